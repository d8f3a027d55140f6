"""The attention and mask functions that transformers calls for `attn_implementation="tigon"`."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import causal_mask_function, sdpa_mask

from tigon import ops
from tigon.errors import TigonError
from tigon.models.patch.padding import Padding
from tigon.models.patch.positions import find_samples
from tigon.models.patch.trainer_inputs import numbered_samples
from tigon.models.spec import has_recurrent_layers
from tigon.ops.library import compute_dtype

# Every layer of a forward pass gets the same mask, so the packed layout is cached on it under this name.
_LAYOUT_ATTRIBUTE = "_tigon_layout"
_QUERY_CHUNK = 1024
_SCORE_MODIFIERS = ("softcap", "s_aux", "position_bias")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attends over [rows, heads, tokens, size]. Returns [rows, tokens, heads, size], zero at padding."""
    for name in _SCORE_MODIFIERS:
        if options.get(name) is not None:
            raise _unsupported(f"attention with {name}")
    for name in ("dropout", "output_attentions"):
        if options.get(name):
            raise _unsupported(f"attention with {name}")
    rows, heads, width, size = query.shape
    if size % 8 or size > 256 or value.shape[3] != size:
        raise _unsupported("heads unless q, k and v share a size that is a multiple of 8, up to 256")
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if key.shape[2] != width:
        if not is_causal:
            raise _unsupported("cross-attention")
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)

    shape = torch.Size([rows, width])
    if attention_mask is None and not is_causal:
        # The boundaries that reach a vision tower are those of the text.
        padding, boundaries = Padding(shape, None), ops.Boundaries.from_lengths([width] * rows).to(key.device)
    else:
        padding, boundaries = _layout(attention_mask, shape, options, key.device)
    # Any model may select this attention, including families that have no `ModelSpec` to ask.
    if has_recurrent_layers(getattr(module, "config", None)) and len(boundaries.cu_seqlens) - 1 > rows:
        raise TigonError(
            'These rows are packed, but attn_implementation="tigon" does not reach the linear attention '
            "layers, in which the samples would see each other. Call tigon.accelerate(model), or pad."
        )
    if boundaries.max_seqlen > (options.get("sliding_window") or width):
        raise _unsupported("a sliding window")
    qkv = torch.cat([part.transpose(1, 2).to(compute_dtype(value)) for part in (query, key, value)], 2)
    output = ops.attention(
        padding.remove(qkv.flatten(2)),
        boundaries,
        heads=heads,
        kv_heads=key.shape[1],
        causal=is_causal or attention_mask is not None,
        scale=options.get("scaling"),
    )
    return padding.restore(output).unflatten(2, (heads, size)), None


def _layout(
    mask: Tensor | None, shape: torch.Size, options: dict[str, Any], device: torch.device
) -> tuple[Padding, ops.Boundaries]:
    if layout := getattr(mask, _LAYOUT_ATTRIBUTE, None):
        return cast(tuple[Padding, ops.Boundaries], layout)
    if mask is None:
        sample_ids = torch.ones(shape, dtype=torch.int64, device="cpu")
    else:
        sample_ids = mask.cpu().long() if mask.shape == shape else numbered_samples(mask, shape)
    # transformers' mask overlooks restarting positions when there is a cache, and cu_seq_lens_q always.
    positions, cu_seqlens = options.get("position_ids"), options.get("cu_seq_lens_q")
    # A 4-D mask says everything about which tokens see each other.
    reads_positions = mask is None or mask.dim() == 2
    index, inverse, lengths = find_samples(
        sample_ids,
        positions.cpu().long().expand(1, *shape)
        if reads_positions and positions is not None and positions.dim() == 2
        else None,
        None if cu_seqlens is None else cu_seqlens.cpu().long(),
        has_mask=mask is not None,
    )
    selection = ops.Selection(index, inverse).to(device) if len(index) < len(inverse) else None
    layout = Padding(shape, selection), ops.Boundaries.from_lengths(lengths.tolist()).to(device)
    if hasattr(mask, _LAYOUT_ATTRIBUTE):
        setattr(mask, _LAYOUT_ATTRIBUTE, layout)
    return layout


def sample_id_mask(**arguments: Any) -> Tensor | None:
    """Returns [rows, tokens] sample numbers, with 0 for padding. Decoding gets SDPA's mask instead."""
    # Older releases of transformers pass the queries' positions, and newer ones their count.
    cache_positions = arguments.get("cache_position")
    width, device = (
        (arguments["q_length"], arguments["device"])
        if cache_positions is None
        else (len(cache_positions), cache_positions.device)
    )
    if arguments["kv_length"] != width:
        return cast(Tensor | None, sdpa_mask(**arguments))
    if arguments.get("use_vmap"):
        raise _unsupported("a mask with a function of the model's own")
    rows, mask_function = arguments["batch_size"], arguments.get("mask_function", causal_mask_function)
    if mask_function is causal_mask_function:
        sample_ids = torch.ones(rows, width, dtype=torch.int64, device=device)
    else:
        sample_ids = _sample_ids_of(mask_function, rows, width, device)
    if (is_real := arguments.get("attention_mask")) is not None:
        sample_ids = sample_ids * is_real[:, :width]
    setattr(sample_ids, _LAYOUT_ATTRIBUTE, None)
    return sample_ids


def _sample_ids_of(
    mask_function: Callable[..., Tensor], rows: int, width: int, device: torch.device
) -> Tensor:
    """Numbers the samples of a mask function, which must be causal within each sample and nothing else."""
    row, token = torch.arange(rows, device=device)[:, None], torch.arange(width, device=device)
    head = token.new_zeros(())
    continues = mask_function(row, head, token[None], (token[None] - 1).clamp_min(0))
    sample_ids = (~continues).cumsum(1).expand(rows, width) + 1
    is_plain = torch.ones((), dtype=torch.bool, device=device)
    for queries in token.split(_QUERY_CHUNK):  # All at once would take quadratic memory.
        expected = (sample_ids[:, queries, None] == sample_ids[:, None]) & (token <= queries[:, None])
        is_plain &= (
            mask_function(row[..., None], head, queries[None, :, None], token[None, None]) == expected
        ).all()
    if not is_plain:
        raise _unsupported("a mask that is not causal within each sample, such as a sliding window")
    return sample_ids


def _unsupported(what: str) -> TigonError:
    return TigonError(f'attn_implementation="tigon" cannot compute {what}. Use "sdpa" or "eager".')
