"""One forward pass, as it travels down the levels of a model, and how it is made from a stock call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig

from tigon import ops
from tigon.errors import TigonError
from tigon.models.batch import IGNORED_LABEL, Media, PackedBatch, pack_tokens
from tigon.models.holding import Holding
from tigon.models.host_inputs import (
    hides_all_media,
    next_labels,
    numbered_samples,
    widened_labels,
    with_blank_image,
    with_unseen_media,
)
from tigon.models.host_ranks import must_run_tower, require_whole_sequences
from tigon.models.pasts import Pasts, Prefill
from tigon.models.peers import ALONE
from tigon.models.releases import CACHE, cache_class, can_fill, given_cache
from tigon.ops.library import kernels

Arguments = Mapping[str, Any]
_TENSORS = ("input_ids", "inputs_embeds", *vars(Media()))
PASS = "tigon_pass"  # the keyword that carries a Pass to the next level


# Runs a stack of blocks on tensors with a row for each token, the first being the stream. It also takes
# the count of real tokens. It returns the results that have a row for each token, and the others.
Blocks = Callable[[Sequence[Tensor], ops.Boundaries, Tensor | None], tuple[list[Tensor], list[Tensor]]]


class Runner(Protocol):
    """Another way to run a stack than to call its blocks, such as replaying their kernels."""

    def wants(self, stack: nn.ModuleList, rows: int) -> bool: ...

    def run(
        self,
        stack: nn.ModuleList,
        blocks: Blocks,
        rows: Sequence[Tensor],
        boundaries: ops.Boundaries,
        live: Tensor | None = None,
    ) -> tuple[list[Tensor], list[Tensor]]: ...


class Padding:
    """How packed tokens map to a host's [rows, width] tensors."""

    def __init__(self, shape: torch.Size, selection: ops.Selection | None) -> None:
        self.shape = shape
        self._selection = selection

    def remove(self, padded: Tensor) -> Tensor:
        rows = padded.flatten(0, 1)
        return rows if self._selection is None else ops.select_rows(rows, self._selection)

    def pick(self, padded: Tensor) -> Tensor:
        """The real tokens' entries of a [rows, width] tensor."""
        return padded.flatten() if self._selection is None else padded.flatten()[self._selection.index]

    def place(self, ids: Tensor, filler: int) -> Tensor:
        """The reverse of `pick`."""
        if self._selection is not None:
            ids = torch.nn.functional.pad(ids, (1, 0), value=filler)[self._selection.inverse + 1]
        return ids.view(self.shape[0], -1)

    def restore(self, packed: Tensor) -> Tensor:
        """Padding comes back as zeros."""
        rows = packed if self._selection is None else ops.select_rows(packed, self._selection.reversed())
        return rows.unflatten(0, self.shape)  # type: ignore[no-any-return]


class Pass:
    """Not a dataclass or a tuple, because FSDP copies those and casts the tensors inside."""

    def __init__(self, batch: PackedBatch, *, needs_load: bool = False, label_smoothing: float = 0.0) -> None:
        self.batch = batch
        self.needs_load = needs_load
        self.label_smoothing = label_smoothing
        self.layers = slice(None)  # the part of the text stack to run
        self.peers = ALONE
        # The stream and the deepstack features that are still due, from the layers before and to those after.
        self.incoming: Sequence[Tensor] = ()
        self.outgoing: Sequence[Tensor] = ()
        self.padding = Padding(torch.Size([1, batch.boundaries.tokens]), None)
        self.cache: DynamicCache | None = None  # to fill, for decoding to go on from
        self.prefill: Prefill | None = None  # the same, for Tigon's own decoder
        self.pasts: Pasts | None = None  # With these, each row is one more token of a sequence.
        self.routes: dict[int, Tensor] | None = None  # to fill with each layer's choices of experts
        self.keeps_hidden_states = False
        self.placed_media = False  # Decoding must then know how far positions lag behind tokens.
        self.runner: Runner | None = None
        self.holding = Holding()
        self.wants_log_probs = False  # of the labels, in place of the loss
        self.temperature: float | None = None  # of those. With one, the entropy comes too.
        # Filled on the way.
        self.rotary_table: Tensor | None = None
        self.hidden_states: list[Tensor] = []
        self.router_logits: list[Tensor] = []
        self.loads: list[Tensor] = []
        self.correct: Tensor | None = None
        self.log_probs: Tensor | None = None
        self.entropy: Tensor | None = None

    def record(self, hidden: Tensor) -> None:
        if self.keeps_hidden_states:
            self.hidden_states.append(hidden)

    def stock_outputs(self) -> dict[str, Any]:
        """The optional fields of a transformers output."""
        outputs: dict[str, Any] = {CACHE: self.cache}
        if self.keeps_hidden_states:
            outputs["hidden_states"] = tuple(map(self.padding.restore, self.hidden_states))
        if self.router_logits:
            outputs["router_logits"] = tuple(
                self.padding.restore(logits).flatten(0, 1) for logits in self.router_logits
            )
        return outputs


def setting(arguments: Arguments, config: PreTrainedConfig, name: str) -> Any:
    """An argument whose default is in the config."""
    value = arguments.get(name)
    return getattr(config.get_text_config(), name, None) if value is None else value


def needs_stock(module: nn.Module, arguments: Arguments) -> bool:
    """Decoding from a cache, attention maps and a custom loss are left to transformers' own code.

    So is placing media that `generate` has already encoded. The text stack below still runs on Tigon.
    """
    cache = given_cache(arguments)
    decoding = cache is not None and not can_fill(cache, module)
    config = cast(PreTrainedConfig, module.config)
    custom_loss = (
        "_loss_function" in vars(module) or arguments.get("ignore_index", IGNORED_LABEL) != IGNORED_LABEL
    )
    return PASS not in arguments and (
        decoding
        or bool(arguments.get("mm_encoder_outputs"))
        or (custom_loss and hasattr(module, "lm_head"))
        or bool(setting(arguments, config, "output_attentions"))
    )


def begin_pass(module: nn.Module, arguments: Arguments) -> Pass:
    """The pass that the level above began, or a new one from this call's arguments."""
    if PASS in arguments:
        return cast(Pass, arguments[PASS])
    config = cast(PreTrainedConfig, module.config)
    require_whole_sequences(config)
    given = _checked_input(arguments)
    shape = given.shape[:2]
    mask = _sample_marks(arguments, shape)
    positions, starts = (_on_host(arguments, name) for name in ("position_ids", "cu_seq_lens_q"))
    positions = None if positions is None else _position_rows(positions, shape)
    # Of four rows, the first counts tokens or repeats the second. The others are time, height and width.
    index, inverse, lengths = kernels.find_samples(
        mask, positions if positions is None or not _counts_tokens(positions) else positions[0], starts
    )
    if not len(index):
        raise TigonError("attention_mask is all zeros, so the batch has no tokens.")

    batch, sees_media = _pack(module, arguments, shape, index, lengths.tolist())
    # A trainer that gives embeddings and no pixels, as ms-swift does, has run the tower by itself.
    if batch.patches is None and arguments.get("inputs_embeds") is None and must_run_tower(module):
        batch = with_blank_image(batch, config)
    # One row of positions cannot place media, so there the computed ones stand.
    if positions is not None and (len(positions) > 1 or not sees_media):
        batch = replace(batch, positions=positions[-3:].flatten(1)[:, index].int())

    samples_are_rows = len(lengths) <= shape[0]
    if positions is None and not sees_media and samples_are_rows:
        # transformers numbers text by column, and decoding goes on from there.
        batch = replace(batch, positions=(index % shape[1])[None])

    device = given.device
    begun = Pass(batch.to(device), needs_load=bool(setting(arguments, config, "output_router_logits")))
    begun.padding = Padding(
        shape, ops.Selection(index, inverse).to(device) if len(index) < len(inverse) else None
    )
    begun.placed_media = positions is None and sees_media
    begun.keeps_hidden_states = bool(setting(arguments, config, "output_hidden_states"))
    begun.cache = _cache_to_fill(module, arguments, samples_are_rows=samples_are_rows)
    return begun


def _checked_input(arguments: Arguments) -> Tensor:
    for name in _TENSORS:
        if not isinstance(value := arguments.get(name), Tensor | None):
            raise TigonError(f"{name} is a {type(value).__name__}, but must be a tensor.")
    if arguments.get("is_causal") is False:
        raise TigonError("is_causal is False, but Tigon's text layers are always causal.")
    ids, embeds = arguments.get("input_ids"), arguments.get("inputs_embeds")
    if (ids is None) == (embeds is None):
        raise TigonError("Pass exactly one of input_ids and inputs_embeds.")
    given = cast(Tensor, embeds if ids is None else ids)
    if given.dim() != (3 if ids is None else 2):
        wanted = (
            "inputs_embeds must be [rows, tokens, width]"
            if ids is None
            else "input_ids must be [rows, tokens]"
        )
        raise TigonError(f"{wanted}, not {list(given.shape)}.")
    return given


def _on_host(arguments: Arguments, name: str) -> Tensor | None:
    value = arguments.get(name)
    if value is None:
        return None
    if not isinstance(value, Tensor):
        raise TigonError(f"{name} is a {type(value).__name__}, but must be a tensor.")
    if value.is_floating_point() and name != "attention_mask":
        raise TigonError(f"{name} is {value.dtype}, but must hold integers.")
    return value.cpu().long()


def _sample_marks(arguments: Arguments, shape: torch.Size) -> Tensor:
    mask = arguments.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 4:
        return numbered_samples(mask, shape)
    if (mask := _on_host(arguments, "attention_mask")) is None:
        return torch.ones(shape, dtype=torch.int64, device="cpu")
    return _like_input("attention_mask", mask, shape)


def _counts_tokens(positions: Tensor) -> bool:
    return len(positions) == 4 and not torch.equal(positions[0], positions[1])


def _like_input(name: str, tensor: Tensor, shape: torch.Size) -> Tensor:
    if tensor.shape != shape:
        raise TigonError(
            f"{name} has shape {list(tensor.shape)}, but must be {list(shape)}, as the input is."
        )
    return tensor


def _position_rows(positions: Tensor, shape: torch.Size) -> Tensor:
    rows = positions[None] if positions.dim() == 2 else positions
    if (
        rows.dim() != 3
        or len(rows) not in (1, 3, 4)
        or rows.shape[1] not in (1, shape[0])
        or rows.shape[2] != shape[1]
    ):
        raise TigonError(
            f"position_ids has shape {list(positions.shape)}, but must be {list(shape)}, or 3 or 4 of those."
        )
    return rows.expand(-1, *shape)


def _pack(
    module: Any, arguments: Arguments, shape: torch.Size, index: Tensor, lengths: list[int]
) -> tuple[PackedBatch, bool]:
    """With whether any of its tokens stands for media."""

    def whole_labels(name: str) -> Tensor | None:
        if (given := _on_host(arguments, name)) is None:
            return None
        kept = arguments.get("logits_to_keep") if given.dim() == 2 else None
        given = widened_labels(given, 0 if kept is None else kept, shape, are_shifted=name != "labels")
        return _like_input(name, given, shape)

    media, config = Media(**{name: arguments.get(name) for name in vars(Media())}), module.config
    ids = _on_host(arguments, "input_ids")
    ids = _placeholders(module, arguments["inputs_embeds"], media) if ids is None else ids.flatten()
    if (shifted := whole_labels("shift_labels")) is not None:
        shifted = shifted.flatten()[index]
    elif (labels := whole_labels("labels")) is not None:
        shifted = next_labels(labels, index, lengths)
    if hides_all_media(ids, index, config):
        text = pack_tokens(ids[index], lengths, shifted, Media(), config)
        return with_unseen_media(text, ids, media, config), False
    batch = pack_tokens(ids[index], lengths, shifted, media, config)
    return batch, batch.patches is not None


@torch.no_grad()
def _placeholders(module: Any, embeds: Tensor, media: Media) -> Tensor:
    """Token ids with only the media's filled in. They are known by their embeddings, as in transformers."""
    tokens = torch.zeros(embeds.shape[:2].numel(), dtype=torch.int64, device="cpu")
    for kind, pixels in (("image", media.pixel_values), ("video", media.pixel_values_videos)):
        if pixels is not None and (token := getattr(module.config, f"{kind}_token_id", None)) is not None:
            embedding = module.get_input_embeddings()(torch.tensor([token], device=embeds.device))
            tokens[(embeds == embedding).all(-1).flatten().cpu()] = token
    return tokens


def _cache_to_fill(module: nn.Module, arguments: Arguments, *, samples_are_rows: bool) -> DynamicCache | None:
    config = cast(PreTrainedConfig, module.config)
    if (cache := given_cache(arguments)) is not None:
        if not samples_are_rows:
            raise TigonError(
                "A cache holds one sample a row, but these rows are packed. Pad them, or pass no cache."
            )
        if module.training and getattr(module, "is_gradient_checkpointing", False):
            raise TigonError("Gradient checkpointing drops the cache. Call model.eval() before generating.")
        return cast(DynamicCache, cache)
    scoring = (
        module.training or arguments.get("labels") is not None or arguments.get("shift_labels") is not None
    )
    wanted = arguments.get("use_cache") if scoring else setting(arguments, config, "use_cache")
    is_filled = wanted and samples_are_rows and not module.training
    return cache_class(module)(config=config.get_text_config()) if is_filled else None
