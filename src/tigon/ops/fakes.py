"""The shapes of the operators' results, for tracing with fake tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tigon.errors import TigonError
from tigon.ops import library as library
from tigon.ops.experts import slots_for
from tigon.ops.policy import FIGURES
from tigon.ops.segments import QUANTIZED_BLOCK, TENSORS_PER_SEGMENT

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


def _height(x: Tensor) -> int:
    return x.numel() // x.shape[-1]


def rows_like(x: Tensor, width: int | None = None, dtype: torch.dtype | None = None) -> Tensor:
    return x.new_empty((_height(x), x.shape[-1] if width is None else width), dtype=dtype)


def nothing(like: Tensor) -> Tensor:
    return like.new_empty(0, dtype=torch.float32)


def width_of(segments: Parameters) -> int:
    return sum(weight.shape[0] for weight in segments[::TENSORS_PER_SEGMENT])


@fake("norm_forward")
def _(
    x: Tensor, delta: Tensor | None, parameters: Parameters, eps: float, kind: str, dtype: torch.dtype
) -> Results:
    return (
        rows_like(x, dtype=dtype),
        nothing(x) if delta is None else rows_like(x),
        rows_like(x, 2, torch.float32),
    )


@fake("norm_linear_forward")
def _(
    x: Tensor, parameters: Parameters, lora: Parameters, eps: float, kind: str, dtype: torch.dtype
) -> Results:
    return rows_like(x, width_of(parameters[2:]), dtype), rows_like(x, 2, torch.float32)


@fake("norm_linear_activate")
def _(
    x: Tensor,
    parameters: Parameters,
    lora: Parameters,
    eps: float,
    kind: str,
    dtype: torch.dtype,
    activation: str,
    keeps_input: bool,
) -> Results:
    width = width_of(parameters[2:])
    activated = rows_like(x, width // 2 if activation.endswith("glu") else width, dtype)
    return (
        rows_like(x, width, dtype) if keeps_input else nothing(x),
        activated,
        rows_like(x, 2, torch.float32),
    )


@fake("norm_backward", "norm_linear_backward")
def _(grad_y: Tensor, grad_sum: Tensor | None, x: Tensor, *_: object) -> Results:
    return rows_like(x)


@fake("activation_forward")
def _(x: Tensor, activation: str, scales: Tensor | None) -> Results:
    return rows_like(x, x.shape[-1] // 2 if activation.endswith("glu") else None)


@fake("activation_backward")
def _(grad_y: Tensor, x: Tensor, activation: str, scales: Tensor | None) -> Results:
    return rows_like(x), nothing(x) if scales is None else scales.new_empty(_height(x))


@fake("linear_forward")
def _(x: Tensor, residual: Tensor | None, parameters: Parameters, *_: object) -> Results:
    return rows_like(x if residual is None else residual, width_of(parameters))


@fake("linear_backward")
def _(
    grad_y: Tensor,
    x: Tensor,
    parameters: Parameters,
    lora: Parameters,
    activation: str,
    needs_grad_x: bool,
    *_: object,
) -> Results:
    return rows_like(x) if needs_grad_x else nothing(x)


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


@fake("attend_forward")
def _(
    qkv: Tensor,
    table: Tensor | None,
    norms: Parameters,
    starts: Tensor,
    longest: int,
    heads: int,
    key_heads: int,
    *_: object,
) -> Results:
    out = rows_like(qkv, qkv.shape[-1] // (heads + 2 * key_heads) * heads)
    rotated = rows_like(qkv) if table is not None and norms[0] is None else nothing(qkv)
    return out, qkv.new_empty((heads, _height(qkv)), dtype=torch.float32), rotated


@fake("gated_attend_forward")
def _(
    qkv: Tensor,
    table: Tensor,
    norms: Parameters,
    starts: Tensor,
    longest: int,
    heads: int,
    key_heads: int,
    eps: float,
    scale: float,
    known: Tensor | None,
) -> Results:
    size = norms[0].numel()
    if known is not None:
        return rows_like(qkv, heads * size), nothing(qkv), nothing(qkv), nothing(qkv)
    log_sums = qkv.new_empty((heads, _height(qkv)), dtype=torch.float32)
    return (
        rows_like(qkv, heads * size),
        rows_like(qkv, heads * size),
        log_sums,
        rows_like(qkv, key_heads * size),
    )


@fake("attend_backward", "gated_attend_backward")
def _(grad_out: Tensor, out: Tensor, log_sums: Tensor, qkv: Tensor, *_: object) -> Results:
    return rows_like(qkv)


@fake("delta_forward")
def _(
    projected: Tensor,
    weights: Parameters,
    starts: Tensor,
    key_heads: int,
    key_size: int,
    eps: float,
    gives_states: bool,
    keeps: bool,
) -> Results:
    if keeps:
        raise TigonError("delta_rule: what keeps_states holds depends on the GPU, so it cannot be traced.")
    heads, size = weights[1].numel(), weights[3].numel()
    shape = (starts.numel() - 1, heads, key_size, size) if gives_states else (0,)
    states = projected.new_empty(shape, dtype=torch.float32)
    return rows_like(projected, heads * size), rows_like(projected, heads * size), states, []


@fake("delta_backward")
def _(grad_y: Tensor, o: Tensor, kept: Parameters, projected: Tensor, *_: object) -> Results:
    return rows_like(projected)


@fake("delta_step")
def _(projected: Tensor, weights: Parameters, *_: object) -> Results:
    return rows_like(projected, weights[1].numel() * weights[3].numel())


@fake("route_forward")
def _(
    logits: Tensor, live: Tensor | None, top_k: int, normalize: bool, needs_load: bool, *_: object
) -> Results:
    load = logits.new_empty((2, logits.shape[-1]), dtype=torch.float32) if needs_load else nothing(logits)
    return rows_like(logits, top_k, torch.int32), rows_like(logits, top_k, torch.float32), load


@fake("route_backward")
def _(logits: Tensor, *_: object) -> Results:
    return rows_like(logits)


@fake("dispatch")
def _(chosen: Tensor, first_expert: int, experts: int) -> Results:
    slots = slots_for(chosen.numel(), experts)
    offsets, by_size = chosen.new_empty(experts + 1), chosen.new_empty(experts)
    return offsets, rows_like(chosen), chosen.new_empty(slots), chosen.new_empty(slots), by_size


@fake("address")
def _(
    chosen: Tensor, weights: Tensor, first: int, experts: int, peers: int, own: int, lead: int, light: int
) -> Results:
    tokens, top_k = chosen.shape
    seats = (peers - 1) * lead + slots_for(tokens * torch.sym_min(top_k, peers - 1), 2 * peers)
    tickets = weights.new_empty(seats, 2 * top_k)
    return chosen.new_empty(tokens, peers), chosen.new_empty(seats), tickets, weights.new_empty(peers, 2)


@fake("experts_forward")
def _(
    x: Tensor,
    residual: Tensor | None,
    weights: Tensor,
    plan: Parameters,
    parameters: Parameters,
    lora: Parameters,
    keeps: bool,
) -> Results:
    pre_activation = x.new_empty((plan[2].shape[0], parameters[0].shape[1])) if keeps else nothing(x)
    return rows_like(x if residual is None else residual), pre_activation


@fake("experts_backward")
def _(
    grad_y: Tensor,
    x: Tensor,
    pre_activation: Tensor | None,
    weights: Tensor,
    plan: Parameters,
    parameters: Parameters,
    *rest: object,
) -> Results:
    slots, width, postpones = plan[2].shape[0], parameters[0].shape[1], rest[-1]
    left = (x.new_empty(slots, size) if postpones else nothing(x) for size in (width, width // 2))
    return rows_like(x), rows_like(weights), *left


@fake("experts_step")
def _(x: Tensor, residual: Tensor | None, *_: object) -> Results:
    return rows_like(x if residual is None else residual)


@fake("attend_step")
def _(qkv: Tensor, table: Tensor, *rest: Any) -> Results:
    return rows_like(qkv, rest[4] * table.shape[1])


@fake("gated_attend_step")
def _(qkv: Tensor, table: Tensor, norms: Parameters, *rest: Any) -> Results:
    return rows_like(qkv, rest[3] * norms[0].numel())


@fake("policy_loss")
def _(log_probs: Tensor, *rest: Any) -> Results:
    return log_probs.new_empty(rest[7].numel(), 1 + len(FIGURES)), log_probs.new_empty(log_probs.numel())


@fake("experts_bank_gradients", "sample")
def _(*_: object) -> None:
    return None


@fake("cross_entropy_forward")
def _(
    hidden: Tensor,
    weight: Tensor,
    thin_weight: Tensor,
    targets: Tensor,
    token_weights: Tensor | None,
    smoothing: float,
    chunk_rows: int,
    needs_grad_hidden: bool,
    needs_grad_weight: bool,
    needs_grad_thin: bool,
) -> Results:
    last_chunk = (torch.sym_min(_height(hidden), chunk_rows), _round_up(weight.shape[0], 8))
    return (
        rows_like(hidden, 2, torch.float32),
        rows_like(hidden) if needs_grad_hidden else nothing(hidden),
        hidden.new_empty(last_chunk) if needs_grad_weight else nothing(hidden),
        rows_like(weight, dtype=torch.float32)
        if needs_grad_weight and _height(hidden) > chunk_rows
        else nothing(hidden),
        rows_like(thin_weight, dtype=torch.float32) if needs_grad_thin else nothing(hidden),
    )


@fake("cross_entropy_backward")
def _(scale: Tensor, hidden: Tensor, grad_hidden: Tensor, *_: object) -> Results:
    return rows_like(hidden) if grad_hidden.dim() == 2 else nothing(hidden)


@fake("summarize_forward")
def _(hidden: Tensor, *_: object) -> Results:
    return rows_like(hidden, 3, torch.float32)


@fake("summarize_backward")
def _(grad_summaries: Tensor, summaries: Tensor, hidden: Tensor, *_: object) -> Results:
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
