"""The shapes of the FP8 operators' results, for tracing with fake tensors."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import unset_fake_temporarily

from tigon.ops.fakes import Parameters, Results, fake, nothing, rows_like
from tigon.ops.fp8.recipes import Recipe, columnwise_shape
from tigon.ops.segments import TENSORS_PER_SEGMENT


def _columnwise(like: Tensor, recipe: Recipe, rows: int, cols: int, exists: bool, experts: int = 0) -> Tensor:
    device = like.device
    with unset_fake_temporarily():  # The layout depends on the real device's kernels.
        shape = columnwise_shape(recipe, device, rows, cols, experts) if exists else (0,)
    return like.new_empty(shape, dtype=torch.uint8)


def _per_token(like: Tensor, recipe: Recipe, count: int, exists: bool) -> Tensor:
    """Amaxes and bounds, of which MXFP8 has none."""
    return like.new_empty(count if exists and recipe == "fp8" else 0, dtype=torch.float32)


@fake("fp8_cast_weights", "adamw_step_with_fp8_copies")
def _(*_: object) -> Results:
    return None


@fake("experts_forward")
def _(
    x: Tensor, residual: Tensor | None, weights: Tensor, plan: Parameters, parameters: Parameters, *rest: Any
) -> Results:
    _, recipe, _, saves, trains_down = rest
    slots, (experts, gate_up_width, _) = plan[2].numel(), parameters[0].shape
    saves_fp8 = saves and trains_down and bool(recipe)
    return [
        rows_like(x if residual is None else residual),
        x.new_empty((slots, gate_up_width)) if saves else nothing(x),
        _columnwise(x, recipe, slots, gate_up_width // 2, True, experts) if saves_fp8 else nothing(x),
        _per_token(x, recipe, slots, saves_fp8),
        _per_token(x, recipe, slots, saves),
    ]


@fake("experts_backward")
def _(
    grad_y: Tensor,
    x: Tensor,
    saved: Parameters,
    weights: Tensor,
    plan: Parameters,
    parameters: Parameters,
    *rest: Any,
) -> Results:
    _, recipe, _, _, modes, defers_wgrad = rest
    results, slots = [rows_like(x), weights.new_empty(plan[1].shape)], plan[2].numel()
    for index in (0, TENSORS_PER_SEGMENT):
        experts, outputs, inputs = parameters[index].shape
        gradient, amax, input = (nothing(x) for _ in range(3))
        is_deferred = defers_wgrad and modes[index]
        if is_deferred and recipe == "fp8":
            gradient, amax = _columnwise(x, recipe, slots, outputs, True, experts), weights.new_empty(1)
            if not (index and saved):
                input = _columnwise(x, recipe, slots, inputs, True, experts)
        elif is_deferred and not recipe and index:
            input = x.new_empty(slots, inputs)
        elif is_deferred and not recipe:
            gradient = x.new_empty(slots, outputs)
        results += [gradient, amax, input]
    return tuple(results)
