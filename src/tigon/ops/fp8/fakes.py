"""The shapes of the FP8 operators' results, for tracing with fake tensors."""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.fakes import Parameters, Results, fake, nothing, rows_like, width_of
from tigon.ops.fp8.state import ALIGNMENT
from tigon.ops.segments import TENSORS_PER_SEGMENT


def _slabs(like: Tensor, rows: int, cols: int, exist: bool) -> Tensor:
    return like.new_empty((-(-rows // ALIGNMENT), cols, ALIGNMENT) if exist else (0,), dtype=torch.uint8)


def _kept(like: Tensor, rows: int, cols: int, exist: bool) -> list[Tensor]:
    return [_slabs(like, rows, cols, exist), like.new_empty(rows if exist else 0, dtype=torch.float32)]


@fake("fp8_weights", "fp8_bank_gradient", "adamw_step_with_copies")
def _(*_: object) -> Results:
    return None


@fake("fp8_linear_forward")
def _(
    x: Tensor, residual: Tensor | None, parameters: Parameters, lora: Parameters, copy: object, trains: bool
) -> Results:
    y = rows_like(x if residual is None else residual, width_of(parameters))
    return [y, *_kept(x, y.shape[0], x.shape[-1], trains)]


@fake("fp8_linear_backward")
def _(grad_y: Tensor, *rest: Any) -> Results:
    depth, dtype, needs_grad_x = rest[6:9]
    return rows_like(grad_y, depth, dtype) if needs_grad_x else nothing(grad_y)


@fake("fp8_norm_linear_forward")
def _(x: Tensor, parameters: Parameters, *rest: Any) -> Results:
    *_, dtype, trains = rest
    y = rows_like(x, width_of(parameters[2:]), dtype)
    return [y, rows_like(x, 2, torch.float32), *_kept(x, y.shape[0], x.shape[-1], trains)]


@fake("fp8_norm_linear_backward")
def _(grad_y: Tensor, grad_sum: Tensor | None, x: Tensor, *_: object) -> Results:
    return rows_like(x)


@fake("fp8_mlp_forward")
def _(x: Tensor, parameters: Parameters, *rest: Any) -> Results:
    *_, dtype, _, trains_up, trains_down, keeps, finishes = rest
    moments, inner = rows_like(x, 2, torch.float32), parameters[-TENSORS_PER_SEGMENT].shape[1]
    return [
        rows_like(x) if finishes else nothing(x),
        moments,
        rows_like(x, width_of(parameters[2:-TENSORS_PER_SEGMENT]), dtype) if keeps else nothing(x),
        *_kept(x, moments.shape[0], x.shape[-1], keeps and trains_up),
        *_kept(x, moments.shape[0], inner, keeps and trains_down),
    ]


@fake("fp8_mlp_backward")
def _(grad_y: Tensor, x: Tensor, *_: object) -> Results:
    return rows_like(x)


@fake("fp8_experts_forward")
def _(
    x: Tensor, residual: Tensor | None, weights: Tensor, plan: Parameters, parameters: Parameters, *rest: bool
) -> Results:
    *_, trains_down, keeps = rest
    slots, wide = plan[2].numel(), parameters[0].shape[1]
    return [
        rows_like(x if residual is None else residual),
        x.new_empty((slots, wide)) if keeps else nothing(x),
        *_kept(x, slots, wide // 2, keeps and trains_down),
        x.new_empty(slots if keeps else 0, dtype=torch.float32),
    ]


@fake("fp8_experts_backward")
def _(
    grad_y: Tensor,
    x: Tensor,
    kept: Parameters,
    weights: Tensor,
    plan: Parameters,
    parameters: Parameters,
    *rest: Parameters,
) -> Results:
    results, slots = [rows_like(x), weights.new_empty(plan[1].shape)], plan[2].numel()
    for index in (0, TENSORS_PER_SEGMENT):
        (_, outputs, inputs), trains = parameters[index].shape, bool(rest[-1][index])
        peak = x.new_empty(int(trains), dtype=torch.float32)
        results += [
            _slabs(x, slots, outputs, trains),
            peak,
            _slabs(x, slots, inputs, trains and not (index and kept)),
        ]
    return tuple(results)
