"""Turns a call with transformers' arguments into a `Pass`: checks it, finds its samples and packs them."""

from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from tigon import ops
from tigon.errors import TigonError
from tigon.models.batch import Media, PackedBatch, pack_tokens
from tigon.models.passes import PASS, Arguments, Pass, PassContext, StockCall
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
from tigon.models.patch.transformers_compat import cache_class, given_cache
from tigon.models.spec import ModelSpec, has_recurrent_layers

_TENSORS = ("input_ids", "inputs_embeds", *vars(Media()))


def setting(arguments: Arguments, config: PreTrainedConfig, name: str) -> Any:
    """The value of an argument whose default is in the config."""
    value = arguments.get(name)
    return getattr(config.get_text_config(), name, None) if value is None else value


def returns_dict(module: Any, arguments: Arguments) -> bool:
    given = arguments.get("return_dict")
    return PASS in arguments or bool(module.config.return_dict if given is None else given)


def begin_pass(module: nn.Module, spec: ModelSpec, arguments: Arguments) -> Pass:
    """The pass that the level above began, or a new one from this call's arguments."""
    if PASS in arguments:
        return cast(Pass, arguments[PASS])
    config = cast(PreTrainedConfig, module.config)
    given = _checked_input(arguments)
    shape = given.shape[:2]
    mask = _sample_marks(arguments, shape)
    positions = _cpu_integers(arguments, "position_ids")
    positions = None if positions is None else _position_rows(positions, shape)
    index, inverse, lengths = _find_samples(module, arguments, mask, positions)
    if not len(index):
        raise TigonError("attention_mask is all zeros, so the batch has no tokens.")

    batch, sees_media = _pack(module, arguments, shape, index, lengths.tolist())
    # A trainer that gives embeddings and no pixels, as ms-swift does, has run the tower by itself.
    if batch.patches is None and arguments.get("inputs_embeds") is None and must_run_tower(module, spec):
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

    batch = batch.to(given.device)
    selection = ops.Selection(index, inverse).to(given.device) if len(index) < len(inverse) else None
    cache = _cache_for(module, arguments, samples_are_rows=samples_are_rows)
    call = StockCall(
        Padding(shape, selection),
        cache=None if isinstance(cache, UnfilledCache) else cache,
        unfilled_cache=cache if isinstance(cache, UnfilledCache) else None,
        keeps_hidden_states=bool(setting(arguments, config, "output_hidden_states")),
        placed_media=places_media,
    )
    context = PassContext(needs_router_loads=bool(setting(arguments, config, "output_router_logits")))
    return Pass(batch, context, stock=call)


def _find_samples(
    module: Any, arguments: Arguments, mask: Tensor, positions: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    given_mask, cu_seqlens = arguments.get("attention_mask"), _cpu_integers(arguments, "cu_seq_lens_q")
    if cu_seqlens is not None and arguments.get("cu_seq_lens_k") is not arguments["cu_seq_lens_q"]:
        cu_seqlens_k = _cpu_integers(arguments, "cu_seq_lens_k")
        if cu_seqlens_k is not None and not torch.equal(cu_seqlens_k, cu_seqlens):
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
        mask, positions, cu_seqlens, has_mask=given_mask is not None, otherwise=rule
    )
    if has_recurrent_layers(text) and len(index):
        ends = lengths.cumsum(0)
        if (index[ends - 1] - index[ends - lengths] >= lengths).any():
            raise TigonError(
                "attention_mask hides tokens in the middle of a sample. transformers' linear attention runs "
                "over those as zeros, and Tigon's cannot. Remove them, or pad only on the left and right."
            )
        if rule == "gaps" and len(lengths) > len(
            find_samples(mask, positions, cu_seqlens, has_mask=False)[2]
        ):
            raise TigonError(
                "position_ids skip or repeat. There transformers would begin a sample in the attention "
                "layers but not in the linear ones. Pass an attention_mask of ones, or cu_seq_lens_q."
            )
    return index, inverse, lengths


def _require_matching_token_types(arguments: Arguments, real: Tensor, config: Any) -> None:
    """transformers places media by `mm_token_type_ids`, and Tigon by the ids that those are made from."""
    types, ids = _cpu_integers(arguments, "mm_token_type_ids"), arguments["input_ids"]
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


def _cpu_integers(arguments: Arguments, name: str) -> Tensor | None:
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
    """The attention mask as [rows, width] integers on the CPU, with 0 for padding."""
    mask = arguments.get("attention_mask")
    if isinstance(mask, Tensor) and mask.dim() == 4:
        return numbered_samples(mask, shape)
    if (mask := _cpu_integers(arguments, "attention_mask")) is None:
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
    """The packed batch, and whether any of its tokens stands for media."""

    def whole_labels(name: str) -> Tensor | None:
        if (given := _cpu_integers(arguments, name)) is None:
            return None
        kept = arguments.get("logits_to_keep") if given.dim() == 2 else None
        given = widened_labels(given, 0 if kept is None else kept, shape, are_shifted=name != "labels")
        return _like_input(name, given, shape)

    media, config = Media(**{name: arguments.get(name) for name in vars(Media())}), module.config
    ids = _cpu_integers(arguments, "input_ids")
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
    """Token ids that are 0 except at media tokens, which their embeddings identify, as in transformers."""
    tokens = torch.zeros(embeds.shape[:2].numel(), dtype=torch.int64, device="cpu")
    for kind, pixels in (("image", media.pixel_values), ("video", media.pixel_values_videos)):
        if pixels is not None and (token := getattr(module.config, f"{kind}_token_id", None)) is not None:
            embedding = module.get_input_embeddings()(torch.tensor([token], device=embeds.device))
            tokens[(embeds == embedding).all(-1).flatten().cpu()] = token
    return tokens


def _is_checkpointing(module: Any) -> bool:
    """Asks only the text stack, since `is_gradient_checkpointing` walks every module at each call."""
    if not module.training:
        return False
    stack = module.get_decoder()
    return any(getattr(part, "gradient_checkpointing", False) for part in (stack, *stack.layers))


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
