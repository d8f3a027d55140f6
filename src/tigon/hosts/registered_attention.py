"""What transformers calls for `attn_implementation="tigon"`."""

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
from tigon.ops.library import compute_dtype

_LAYOUT = "_tigon_layout"  # on a mask of ours, which every layer of one call is given
_QUERIES_AT_ONCE = 1024
_CHANGES_SCORES = ("softcap", "s_aux", "position_bias")


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """From [rows, heads, tokens, size] to [rows, tokens, heads, size], with zeros at padding."""
    for name in _CHANGES_SCORES:
        if options.get(name) is not None:
            raise _refusal(f"attention with {name}")
    for name in ("dropout", "output_attentions"):
        if options.get(name):
            raise _refusal(f"attention with {name}")
    rows, heads, width, size = query.shape
    if size % 8 or size > 256 or value.shape[3] != size:
        raise _refusal("heads unless q, k and v share a size that is a multiple of 8, up to 256")
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    if key.shape[2] != width:
        if not is_causal:
            raise _refusal("cross-attention")
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)

    shape = torch.Size([rows, width])
    if attention_mask is None and not is_causal:
        # The boundaries that reach a vision tower are those of the text.
        padding, boundaries = Padding(shape, None), ops.Boundaries.from_lengths([width] * rows).to(key.device)
    else:
        padding, boundaries = _layout(attention_mask, shape, options, key.device)
    layer_types = getattr(getattr(module, "config", None), "layer_types", None) or ()
    if "linear_attention" in layer_types and len(boundaries.starts) - 1 > rows:
        raise TigonError(
            'These rows are packed, but attn_implementation="tigon" does not reach the linear attention '
            "layers, in which the samples would see each other. Call tigon.accelerate(model), or pad."
        )
    if boundaries.longest > (options.get("sliding_window") or width):
        raise _refusal("a sliding window")
    qkv = torch.cat([part.transpose(1, 2).to(compute_dtype(value)) for part in (query, key, value)], 2)
    mixed = ops.attention(
        padding.remove(qkv.flatten(2)),
        boundaries,
        heads=heads,
        kv_heads=key.shape[1],
        causal=is_causal or attention_mask is not None,
        scale=options.get("scaling"),
    )
    return padding.restore(mixed).unflatten(2, (heads, size)), None


def _layout(
    mask: Tensor | None, shape: torch.Size, options: dict[str, Any], device: torch.device
) -> tuple[Padding, ops.Boundaries]:
    if layout := getattr(mask, _LAYOUT, None):
        return cast(tuple[Padding, ops.Boundaries], layout)
    if mask is None:
        numbers = torch.ones(shape, dtype=torch.int64, device="cpu")
    else:
        numbers = mask.cpu().long() if mask.shape == shape else numbered_samples(mask, shape)
    # transformers' mask overlooks restarting positions when there is a cache, and cu_seq_lens_q always.
    positions, starts = options.get("position_ids"), options.get("cu_seq_lens_q")
    # A 4-D mask says everything about which tokens see each other.
    reads_positions = mask is None or mask.dim() == 2
    index, inverse, lengths = find_samples(
        numbers,
        positions.cpu().long().expand(1, *shape)
        if reads_positions and positions is not None and positions.dim() == 2
        else None,
        None if starts is None else starts.cpu().long(),
        has_mask=mask is not None,
    )
    selection = ops.Selection(index, inverse).to(device) if len(index) < len(inverse) else None
    layout = Padding(shape, selection), ops.Boundaries.from_lengths(lengths.tolist()).to(device)
    if hasattr(mask, _LAYOUT):
        setattr(mask, _LAYOUT, layout)
    return layout


def mask_of_samples(**given: Any) -> Tensor | None:
    """[rows, tokens], numbering each row's samples, with 0 for padding. Decoding gets sdpa's mask."""
    # Older releases of transformers give the queries' places, and newer ones their count.
    places = given.get("cache_position")
    width, device = (given["q_length"], given["device"]) if places is None else (len(places), places.device)
    if given["kv_length"] != width:
        return cast(Tensor | None, sdpa_mask(**given))
    if given.get("use_vmap"):
        raise _refusal("a mask with a function of the model's own")
    rows, sees = given["batch_size"], given.get("mask_function", causal_mask_function)
    if sees is causal_mask_function:
        numbers = torch.ones(rows, width, dtype=torch.int64, device=device)
    else:
        numbers = _samples_seen(sees, rows, width, device)
    if (is_real := given.get("attention_mask")) is not None:
        numbers = numbers * is_real[:, :width]
    setattr(numbers, _LAYOUT, None)
    return numbers


def _samples_seen(sees: Callable[..., Tensor], rows: int, width: int, device: torch.device) -> Tensor:
    """Raises unless each token sees just its own sample, up to itself."""
    row, token = torch.arange(rows, device=device)[:, None], torch.arange(width, device=device)
    head = token.new_zeros(())
    continues = sees(row, head, token[None], (token[None] - 1).clamp_min(0))
    numbers = (~continues).cumsum(1).expand(rows, width) + 1
    is_plain = torch.ones((), dtype=torch.bool, device=device)
    for queries in token.split(_QUERIES_AT_ONCE):  # All at once would take memory by the square.
        expected = (numbers[:, queries, None] == numbers[:, None]) & (token <= queries[:, None])
        is_plain &= (sees(row[..., None], head, queries[None, :, None], token[None, None]) == expected).all()
    if not is_plain:
        raise _refusal("a mask that is not causal within each sample, such as a sliding window")
    return numbers


def _refusal(what: str) -> TigonError:
    return TigonError(f'attn_implementation="tigon" cannot compute {what}. Use "sdpa" or "eager".')
