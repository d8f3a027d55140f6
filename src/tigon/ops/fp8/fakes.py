"""The shapes of the FP8 operators' results, for tracing with fake tensors."""

from typing import Any

import torch
from torch import Tensor

from tigon.ops.fakes import Parameters, Results, fake, nothing, rows_like, width_of
from tigon.ops.fp8.state import ALIGNMENT
from tigon.ops.segments import TENSORS_PER_SEGMENT


def _columnwise(like: Tensor, rows: int, cols: int, exists: bool) -> Tensor:
    return like.new_empty((-(-rows // ALIGNMENT), cols, ALIGNMENT) if exists else (0,), dtype=torch.uint8)


def _saved_input(like: Tensor, rows: int, cols: int, exists: bool) -> list[Tensor]:
    return [_columnwise(like, rows, cols, exists), like.new_empty(rows if exists else 0, dtype=torch.float32)]


@fake("fp8_cast_weights", "fp8_expert_wgrad", "adamw_step_with_fp8_copies")
def _(*_: object) -> Results:
    return None


@fake("fp8_linear_forward")
def _(
    x: Tensor, residual: Tensor | None, parameters: Parameters, lora: Parameters, copy: object, trains: bool
) -> Results:
    y = rows_like(x if residual is None else residual, width_of(parameters))
    return [y, *_saved_input(x, y.shape[0], x.shape[-1], trains)]


@fake("fp8_linear_backward")
def _(grad_y: Tensor, *rest: Any) -> Results:
    in_features, dtype, needs_grad_x = rest[6:9]
    return rows_like(grad_y, in_features, dtype) if needs_grad_x else nothing(grad_y)


@fake("fp8_norm_linear_forward")
def _(x: Tensor, parameters: Parameters, *rest: Any) -> Results:
    *_, dtype, trains = rest
    y = rows_like(x, width_of(parameters[2:]), dtype)
    return [y, rows_like(x, 2, torch.float32), *_saved_input(x, y.shape[0], x.shape[-1], trains)]


@fake("fp8_norm_linear_backward")
def _(grad_y: Tensor, grad_sum: Tensor | None, x: Tensor, *_: object) -> Results:
    return rows_like(x)


@fake("fp8_mlp_forward")
def _(x: Tensor, parameters: Parameters, *rest: Any) -> Results:
    *_, dtype, _, trains_up, trains_down, saves, computes_output = rest
    moments, inner = rows_like(x, 2, torch.float32), parameters[-TENSORS_PER_SEGMENT].shape[1]
    return [
        rows_like(x) if computes_output else nothing(x),
        moments,
        rows_like(x, width_of(parameters[2:-TENSORS_PER_SEGMENT]), dtype) if saves else nothing(x),
        *_saved_input(x, moments.shape[0], x.shape[-1], saves and trains_up),
        *_saved_input(x, moments.shape[0], inner, saves and trains_down),
    ]


@fake("fp8_mlp_backward")
def _(grad_y: Tensor, x: Tensor, *_: object) -> Results:
    return rows_like(x)


@fake("fp8_experts_forward")
def _(
    x: Tensor, residual: Tensor | None, weights: Tensor, plan: Parameters, parameters: Parameters, *rest: bool
) -> Results:
    *_, trains_down, saves = rest
    slots, gate_up_width = plan[2].numel(), parameters[0].shape[1]
    return [
        rows_like(x if residual is None else residual),
        x.new_empty((slots, gate_up_width)) if saves else nothing(x),
        *_saved_input(x, slots, gate_up_width // 2, saves and trains_down),
        x.new_empty(slots if saves else 0, dtype=torch.float32),
    ]


@fake("fp8_experts_backward")
def _(
    grad_y: Tensor,
    x: Tensor,
    saved: Parameters,
    weights: Tensor,
    plan: Parameters,
    parameters: Parameters,
    *rest: Parameters,
) -> Results:
    results, slots = [rows_like(x), weights.new_empty(plan[1].shape)], plan[2].numel()
    for index in (0, TENSORS_PER_SEGMENT):
        (_, outputs, inputs), trains = parameters[index].shape, bool(rest[-1][index])
        amax = x.new_empty(int(trains), dtype=torch.float32)
        results += [
            _columnwise(x, slots, outputs, trains),
            amax,
            _columnwise(x, slots, inputs, trains and not (index and saved)),
        ]
    return tuple(results)
