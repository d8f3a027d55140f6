"""One forward pass, as it travels down the levels of a model, and how it is made from a stock call."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Protocol, Self, cast, dataclass_transform

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig

from tigon import ops
from tigon.errors import TigonError
from tigon.models.batch import Media, PackedBatch, pack_tokens
from tigon.models.decode_cache import DecodeCache, Prefill
from tigon.models.parallel_context import NO_PARALLELISM, ParallelContext
from tigon.models.patch.caches import UnfilledCache
from tigon.models.patch.padding import Padding
from tigon.models.patch.positions import StockRule, find_samples
from tigon.models.patch.trainer_inputs import (
    hides_all_media,
    next_labels,
    numbered_samples,
    widened_labels,
    with_blank_image,
    with_unseen_media,
)
from tigon.models.patch.trainer_ranks import must_run_tower
from tigon.models.patch.transformers_compat import CACHE, cache_class, given_cache
from tigon.models.recompute import RecomputePolicy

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


@dataclass_transform(frozen_default=True)
class Opaque:
    """An immutable record that torch's wrappers hand on untouched.

    FSDP2 and checkpoint wrappers rebuild the dataclasses and tuples among a module's arguments and results,
    and cast the tensors inside them. They leave an instance of a plain class alone.
    """

    _fields: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls) -> None:
        cls._fields = tuple(inspect.get_annotations(cls))

    def __init__(self, *positional: Any, **named: Any) -> None:
        vars(self).update(zip(self._fields, positional, strict=False), **named)
        if vars(self).keys() - self._fields:
            raise TypeError(f"{type(self).__name__} has the fields {self._fields}, not {tuple(named)}.")

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{type(self).__name__} is immutable. Use replace({name}=...).")

    def replace(self, **changes: Any) -> Self:
        """A copy with these fields changed."""
        return type(self)(**vars(self) | changes)


class PassInputs(Opaque):
    """The data that a forward pass reads."""

    batch: PackedBatch
    # From the previous pipeline stage: the residual, then the deepstack features that are still to be added.
    incoming: Sequence[Tensor] = ()


class PassContext(Opaque):
    """How a forward pass runs. The defaults run the whole model on one rank, with no recomputation."""

    parallel: ParallelContext = NO_PARALLELISM
    layers: slice = slice(None)  # the text layers of this pipeline stage
    recompute: RecomputePolicy = RecomputePolicy()
    runner: Runner | None = None
    label_smoothing: float = 0.0
    needs_router_loads: bool = False  # for the balance loss
    records_routes: bool = False
    prefill: Prefill | None = None  # where a pass over prompts stores their KV cache
    decode_cache: DecodeCache | None = None  # With it, each row is the next token of a sequence.


class PassOutputs(Opaque):
    """What a forward pass returns. A pipeline stage before the last has no loss and no log-probabilities."""

    hidden: Tensor | None = None  # [rows, width], from `compute_hidden`
    loss: Tensor | None = None
    correct: Tensor | None = None  # how many labels had the largest logit
    log_probs: Tensor | None = None  # one for each label
    entropy: Tensor | None = None
    outgoing: Sequence[Tensor] = ()  # the next pipeline stage's `incoming`
    router_loads: Sequence[Tensor] = ()  # one for each MoE layer
    routes: Mapping[int, Tensor] = {}  # the experts that each token chose, by the index of the layer


def compute_loss(model: Any, inputs: PassInputs, context: PassContext, num_items: int) -> PassOutputs:
    """Runs the model for its cross-entropy, which is summed over the labels and divided by `num_items`."""
    current = _as_pass(inputs, context)
    loss = model(num_items_in_batch=num_items, skip_logits=True, **{PASS: current}).loss
    return _outputs_of(current).replace(loss=loss)


def compute_log_probs(
    model: Any, inputs: PassInputs, context: PassContext, temperature: float | None = None
) -> PassOutputs:
    """Runs the model for the log-probabilities of the labels. With a temperature, the entropy comes too."""
    current = _as_pass(inputs, context)
    current.wants_log_probs, current.temperature = temperature is None, temperature
    model(skip_logits=True, **{PASS: current})
    return _outputs_of(current)


def compute_hidden(model: Any, inputs: PassInputs, context: PassContext) -> PassOutputs:
    """Runs the model without its head, for the final hidden states."""
    current = _as_pass(inputs, context)
    hidden = model.model(**{PASS: current})[0]
    return _outputs_of(current).replace(hidden=hidden)


def _as_pass(inputs: PassInputs, context: PassContext) -> "Pass":
    made = Pass(inputs.batch, needs_load=context.needs_router_loads, label_smoothing=context.label_smoothing)
    made.incoming, made.peers, made.layers = inputs.incoming, context.parallel, context.layers
    made.holding, made.runner = context.recompute, context.runner
    made.prefill, made.pasts = context.prefill, context.decode_cache
    made.routes = {} if context.records_routes else None
    return made


def _outputs_of(done: "Pass") -> PassOutputs:
    return PassOutputs(
        correct=done.correct,
        log_probs=done.log_probs,
        entropy=done.entropy,
        outgoing=done.outgoing,
        router_loads=done.loads,
        routes=done.routes or {},
    )


class Pass:
    """Not a dataclass or a tuple, because FSDP copies those and casts the tensors inside."""

    def __init__(self, batch: PackedBatch, *, needs_load: bool = False, label_smoothing: float = 0.0) -> None:
        self.batch = batch
        self.needs_load = needs_load
        self.label_smoothing = label_smoothing
        # A user may have changed the model since the last such call, so this pass checks it.
        self.from_stock_call = False
        self.balance_top_k: int | None = None  # the choices for each token that its balance loss counts
        self.layers = slice(None)  # the part of the text stack to run
        self.peers = NO_PARALLELISM
        # The stream and the deepstack features that are still due, from the layers before and to those after.
        self.incoming: Sequence[Tensor] = ()
        self.outgoing: Sequence[Tensor] = ()
        self.padding = Padding(torch.Size([1, batch.boundaries.tokens]), None)
        self.cache: DynamicCache | None = None  # to fill, for decoding to go on from
        self.unfilled_cache: UnfilledCache | None = None  # to return in its place
        self.prefill: Prefill | None = None  # the same, for Tigon's own decoder
        self.pasts: DecodeCache | None = None  # With these, each row is one more token of a sequence.
        self.routes: dict[int, Tensor] | None = None  # to fill with each layer's choices of experts
        self.keeps_hidden_states = False
        self.placed_media = False  # Decoding must then know how far positions lag behind tokens.
        self.runner: Runner | None = None
        self.holding = RecomputePolicy()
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
        outputs: dict[str, Any] = {CACHE: self.unfilled_cache if self.cache is None else self.cache}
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


def returns_dict(module: Any, arguments: Arguments) -> bool:
    given = arguments.get("return_dict")
    return PASS in arguments or bool(module.config.return_dict if given is None else given)


def begin_pass(module: nn.Module, arguments: Arguments) -> Pass:
    """The pass that the level above began, or a new one from this call's arguments."""
    if PASS in arguments:
        return cast(Pass, arguments[PASS])
    config = cast(PreTrainedConfig, module.config)
    given = _checked_input(arguments)
    shape = given.shape[:2]
    mask = _sample_marks(arguments, shape)
    positions = _on_host(arguments, "position_ids")
    positions = None if positions is None else _position_rows(positions, shape)
    index, inverse, lengths = _find_samples(module, arguments, mask, positions)
    if not len(index):
        raise TigonError("attention_mask is all zeros, so the batch has no tokens.")

    batch, sees_media = _pack(module, arguments, shape, index, lengths.tolist())
    # A trainer that gives embeddings and no pixels, as ms-swift does, has run the tower by itself.
    if batch.patches is None and arguments.get("inputs_embeds") is None and must_run_tower(module):
        batch = with_blank_image(batch, config)
    # transformers places media only by token ids.
    places_media = positions is None and sees_media and arguments.get("input_ids") is not None
    row_of_sample = index[lengths.cumsum(0) - 1] // shape[1]
    samples_are_rows = bool(row_of_sample.diff().all())
    if positions is not None:
        batch = replace(batch, positions=positions[-3:].flatten(1)[:, index].int())
    elif places_media:
        _require_matching_token_types(arguments, index, config)
    elif samples_are_rows or sees_media:
        # transformers numbers text by column, and decoding goes on from there.
        batch = replace(batch, positions=(index % shape[1])[None])

    device = given.device
    begun = Pass(batch.to(device), needs_load=bool(setting(arguments, config, "output_router_logits")))
    begun.padding = Padding(
        shape, ops.Selection(index, inverse).to(device) if len(index) < len(inverse) else None
    )
    begun.from_stock_call, begun.placed_media = True, places_media
    begun.keeps_hidden_states = bool(setting(arguments, config, "output_hidden_states"))
    cache = _cache_for(module, arguments, samples_are_rows=samples_are_rows)
    if isinstance(cache, UnfilledCache):
        begun.unfilled_cache = cache
    else:
        begun.cache = cache
    return begun


def _find_samples(
    module: Any, arguments: Arguments, mask: Tensor, positions: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    given_mask, starts = arguments.get("attention_mask"), _on_host(arguments, "cu_seq_lens_q")
    if starts is not None and arguments.get("cu_seq_lens_k") is not arguments["cu_seq_lens_q"]:
        key_starts = _on_host(arguments, "cu_seq_lens_k")
        if key_starts is not None and not torch.equal(key_starts, starts):
            raise TigonError("cu_seq_lens_k differs from cu_seq_lens_q, but Tigon needs the two to be equal.")
    if given_mask is not None and given_mask.dim() == 4:
        positions = None  # Such a mask says everything about which tokens see each other.
    text = module.config.get_text_config()
    rule: StockRule = "never"
    if given_mask is None and "flash" in (text._attn_implementation or ""):
        rule = "restarts"
    elif given_mask is None and not _stock_has_cache(module, arguments):
        rule = "gaps"
    index, inverse, lengths = find_samples(
        mask, positions, starts, has_mask=given_mask is not None, otherwise=rule
    )
    if "linear_attention" in (getattr(text, "layer_types", None) or ()) and len(index):
        ends = lengths.cumsum(0)
        if (index[ends - 1] - index[ends - lengths] >= lengths).any():
            raise TigonError(
                "attention_mask hides tokens in the middle of a sample. transformers' linear attention runs "
                "over those as zeros, and Tigon's cannot. Remove them, or pad only on the left and right."
            )
        if rule == "gaps" and len(lengths) > len(find_samples(mask, positions, starts, has_mask=False)[2]):
            raise TigonError(
                "position_ids skip or repeat. There transformers would begin a sample in the attention "
                "layers but not in the linear ones. Pass an attention_mask of ones, or cu_seq_lens_q."
            )
    return index, inverse, lengths


def _require_matching_token_types(arguments: Arguments, real: Tensor, config: Any) -> None:
    """transformers places media by `mm_token_type_ids`, and Tigon by the ids that those are made from."""
    types, ids = _on_host(arguments, "mm_token_type_ids"), arguments["input_ids"]
    if types is None:
        return
    ids = ids.cpu()
    expected = (ids == config.image_token_id) + 2 * (ids == config.video_token_id)
    if (_like_input("mm_token_type_ids", types, ids.shape) != expected).flatten()[real].any():
        raise TigonError(
            "mm_token_type_ids does not mark the image and video tokens of input_ids. Pass both as the "
            "processor returns them, or pass position_ids."
        )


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
    value = value.cpu()
    if value.is_floating_point() and value.frac().any():
        raise TigonError(f"{name} holds fractions. Mark real tokens with 1 and padding with 0.")
    return value.long()


def _sample_marks(arguments: Arguments, shape: torch.Size) -> Tensor:
    mask = arguments.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 4:
        return numbered_samples(mask, shape)
    if (mask := _on_host(arguments, "attention_mask")) is None:
        return torch.ones(shape, dtype=torch.int64, device="cpu")
    return _like_input("attention_mask", mask, shape)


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


def _is_checkpointing(module: Any) -> bool:
    return bool(module.training and module.is_gradient_checkpointing)


def _stock_has_cache(module: Any, arguments: Arguments) -> bool:
    is_wanted = setting(arguments, module.config, "use_cache") and not _is_checkpointing(module)
    return bool(is_wanted) or given_cache(arguments) is not None


def _cache_for(module: Any, arguments: Arguments, *, samples_are_rows: bool) -> Any:
    """The cache to fill, an UnfilledCache, or None where transformers would return none either."""
    if (cache := given_cache(arguments)) is not None:
        if not samples_are_rows:
            raise TigonError(
                "A cache holds one sample a row, but these rows are packed. Pad them, or pass no cache."
            )
        if _is_checkpointing(module):
            raise TigonError("Gradient checkpointing drops the cache. Call model.eval() before generating.")
        return cache
    if not _stock_has_cache(module, arguments):
        return None
    if not samples_are_rows:
        return UnfilledCache("the rows of the call that returned it were packed. Pad them.")
    # Configs turn `use_cache` on by default, and a cache would cost every training step memory and time.
    has_labels = arguments.get("labels") is not None or arguments.get("shift_labels") is not None
    if (module.training or has_labels) and not arguments.get("use_cache"):
        return UnfilledCache("a call in training mode or with labels fills one only if given use_cache=True.")
    return cache_class(module)(config=module.config.get_text_config())
