"""The shapes of the operators' results, for tracing with fake tensors.

A layer has none, because what it saves depends on the GPU's kernels.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tigon.ops import library as library
from tigon.ops.experts import slots_for
from tigon.ops.policy import METRICS
from tigon.ops.segments import QUANTIZED_BLOCK

Parameters = Sequence[Any]
Results = Tensor | list[Tensor] | tuple[Tensor | list[Tensor], ...] | None


def fake(*names: str) -> Callable[[Callable[..., Results]], None]:
    def register(shapes: Callable[..., Results]) -> None:
        for name in names:
            torch.library.register_fake(f"tigon::{name}")(shapes)

    return register


def _round_up(value: int, step: int) -> int:
    return (value + step - 1) // step * step


def _block_bytes(bits: int) -> int:
    return QUANTIZED_BLOCK * bits // 8 + 2


def _row_count(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


def rows_like(x: Tensor, width: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty((_row_count(x), x.shape[-1] if width is None else width), dtype=dtype)


def nothing(like: Tensor) -> Tensor:
    return like.new_empty(0, dtype=torch.float32)


@fake("norm_forward")
def _(
    x: Tensor, delta: Tensor | None, parameters: Parameters, eps: float, kind: str, dtype: torch.dtype
) -> Results:
    return (
        rows_like(x, dtype=dtype),
        nothing(x) if delta is None else rows_like(x),
        rows_like(x, 2, torch.float32),
    )


@fake("norm_backward")
def _(grad_y: Tensor, grad_sum: Tensor | None, x: Tensor, *_: object) -> Results:
    return rows_like(x)


@fake("activation_forward")
def _(x: Tensor, activation: str, scales: Tensor | None) -> Results:
    return rows_like(x, x.shape[-1] // 2 if activation.endswith("glu") else None)


@fake("activation_backward")
def _(grad_y: Tensor, x: Tensor, activation: str, scales: Tensor | None) -> Results:
    return rows_like(x), nothing(x) if scales is None else scales.new_empty(_row_count(x))


@fake("gather_rows")
def _(
    source: Tensor, index: Tensor, weights: Tensor | None, base: Tensor | None, dtype: torch.dtype
) -> Results:
    return source.new_empty((index.shape[0], source.shape[-1]), dtype=dtype)


@fake("normalize_pixels")
def _(
    pixels: Tensor, means: Parameters, deviations: Parameters, frames: int, patch: int, dtype: torch.dtype
) -> Results:
    return rows_like(pixels, len(means) * frames * patch * patch, dtype)


@fake("scatter_rows", "adamw_step")
def _(*_: object) -> Results:
    return None


@fake("rotary_table")
def _(positions: Tensor, frequencies: Tensor, axis: Tensor, scale: float) -> Results:
    return frequencies.new_empty((positions.shape[1], 2 * frequencies.numel()))


@fake("rotate")
def _(qkv: Tensor, table: Tensor, norms: Parameters, heads: int, key_heads: int, eps: float) -> Results:
    return rows_like(qkv, (heads + key_heads) * table.shape[-1])


@fake("delta_step")
def _(projected: Tensor, weights: Parameters, *_: object) -> Results:
    return rows_like(projected, weights[1].numel() * weights[3].numel())


@fake("route_forward")
def _(
    logits: Tensor, valid: Tensor | None, top_k: int, normalize: bool, needs_load: bool, *_: object
) -> Results:
    load = logits.new_empty((2, logits.shape[-1]), dtype=torch.float32) if needs_load else nothing(logits)
    return rows_like(logits, top_k, torch.int32), rows_like(logits, top_k, torch.float32), load


@fake("route_backward")
def _(logits: Tensor, *_: object) -> Results:
    return rows_like(logits)


@fake("sort_by_expert")
def _(chosen: Tensor, first_expert: int, experts: int) -> Results:
    slots = slots_for(chosen.numel(), experts)
    offsets, by_size = chosen.new_empty(experts + 1), chosen.new_empty(experts)
    return offsets, rows_like(chosen), chosen.new_empty(slots), chosen.new_empty(slots), by_size


@fake("dispatch_layout")
def _(
    chosen: Tensor,
    weights: Tensor,
    first: int,
    experts: int,
    ranks: int,
    own_rank: int,
    fixed_slots: int,
    max_choices: int,
) -> Results:
    tokens, top_k = chosen.shape
    slots = (ranks - 1) * fixed_slots + slots_for(tokens * torch.sym_min(top_k, ranks - 1), 2 * ranks)
    routing = weights.new_empty(slots, 2 * top_k)
    return chosen.new_empty(tokens, ranks), chosen.new_empty(slots), routing, weights.new_empty(ranks, 2)


@fake("experts_step")
def _(x: Tensor, residual: Tensor | None, *_: object) -> Results:
    return rows_like(x if residual is None else residual)


@fake("attention_step")
def _(qkv: Tensor, table: Tensor, *rest: Any) -> Results:
    return rows_like(qkv, rest[6] * table.shape[1])


@fake("gated_attention_step")
def _(qkv: Tensor, table: Tensor, norms: Parameters, *rest: Any) -> Results:
    return rows_like(qkv, rest[5] * norms[0].numel())


@fake("policy_loss")
def _(log_probs: Tensor, *rest: Any) -> Results:
    return log_probs.new_empty(rest[7].numel(), 1 + len(METRICS)), log_probs.new_empty(log_probs.numel())


@fake("experts_wgrad", "sample")
def _(*_: object) -> None:
    return None


@fake("cross_entropy_forward")
def _(
    hidden: Tensor,
    weight: Tensor,
    lora_b: Tensor,
    targets: Tensor,
    token_weights: Tensor | None,
    smoothing: float,
    chunk_rows: int,
    needs_grad_hidden: bool,
    needs_grad_weight: bool,
    needs_grad_lora_b: bool,
) -> Results:
    last_chunk = (torch.sym_min(_row_count(hidden), chunk_rows), _round_up(weight.shape[0], 8))
    return (
        rows_like(hidden, 2, torch.float32),
        rows_like(hidden) if needs_grad_hidden else nothing(hidden),
        hidden.new_empty(last_chunk) if needs_grad_weight else nothing(hidden),
        rows_like(weight, dtype=torch.float32)
        if needs_grad_weight and _row_count(hidden) > chunk_rows
        else nothing(hidden),
        rows_like(lora_b, dtype=torch.float32) if needs_grad_lora_b else nothing(hidden),
    )


@fake("unnormalized_cross_entropy")
def _(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    token_weights: Tensor | None,
    chunk_rows: int,
    needs_grad_hidden: bool,
    needs_grad_weight: bool,
) -> Results:
    return (
        rows_like(hidden, 2, torch.float32),
        rows_like(hidden) if needs_grad_hidden else nothing(hidden),
        rows_like(weight, dtype=torch.float32) if needs_grad_weight else nothing(hidden),
    )


@fake("cross_entropy_backward")
def _(scale: Tensor, hidden: Tensor | None, grad_hidden: Tensor, *_: object) -> Results:
    return rows_like(grad_hidden) if grad_hidden.dim() == 2 else nothing(scale)


@fake("softmax_stats_forward")
def _(hidden: Tensor, *_: object) -> Results:
    return rows_like(hidden, 3, torch.float32)


@fake("softmax_stats_backward")
def _(grad_stats: Tensor, stats: Tensor, hidden: Tensor, *_: object) -> Results:
    return rows_like(hidden)


@fake("gradient_norm")
def _(gradients: Parameters) -> Results:
    return torch.empty((), dtype=torch.float32, device=gradients[0].device)


@fake("quantize")
def _(weight: Tensor, bits: int) -> Results:
    row_bytes = weight.shape[-1] // QUANTIZED_BLOCK * _block_bytes(bits)
    return weight.new_empty((*weight.shape[:-1], row_bytes), dtype=torch.uint8 if bits == 4 else torch.int8)


@fake("dequantize")
def _(packed: Tensor, dtype: torch.dtype) -> Results:
    blocks = packed.shape[-1] // _block_bytes(4 if packed.dtype == torch.uint8 else 8)
    return rows_like(packed, blocks * QUANTIZED_BLOCK, dtype)
