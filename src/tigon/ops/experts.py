"""The mixture of experts, in stages: route, then dispatch, experts and combine."""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tigon.ops.function import Function, Gradients, Keep
from tigon.ops.library import compute_dtype, kernels
from tigon.ops.segments import Adapter, Segment, flatten
from tigon.ops.sinks import Sinks

GROUP_ALIGNMENT = 16  # csrc/kernels/dispatch/dispatch.h


def slots_for(pairs: int, experts: int) -> int:
    return (pairs + (experts + 1) * (GROUP_ALIGNMENT - 1)) // GROUP_ALIGNMENT * GROUP_ALIGNMENT


class Routing(NamedTuple):
    experts: Tensor  # int32 [tokens, top_k]
    weights: Tensor  # fp32 [tokens, top_k]
    load: Tensor  # fp32 [2, experts] if asked for: how many tokens chose each, and their summed probability


def route(
    logits: Tensor, top_k: int, *, normalize: bool, live: Tensor | None = None, needs_load: bool = False
) -> Routing:
    """Rows from `live` on, an int32 count on the device, are spare and choose no expert."""
    return Routing(*_Route.call(logits, live, top_k, normalize, needs_load))


def experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    residual: Tensor | None = None,
    first_expert: int = 0,
    pairs: int | None = None,
    adapters: tuple[Adapter | None, Adapter | None] = (None, None),
    keep: Keep = Keep.PRE_ACTIVATION,
) -> Tensor:
    """residual + the weighted sum of the chosen SwiGLU experts' outputs.

    `gate_up` [E, 2F, D] and `down` [E, D, F] hold the experts from `first_expert` on.
    Any other choice adds nothing. Buffers are sized for all, or for `pairs` that fall on these experts.
    """
    plan = kernels.dispatch(chosen, first_expert, len(gate_up))
    if pairs is not None:
        slots = slots_for(pairs, len(gate_up))
        plan = (*plan[:2], plan[2][:slots], plan[3][:slots], plan[4])
    parameters, lora = flatten([Segment(gate_up, None, adapters[0]), Segment(down, None, adapters[1])])
    if keep is Keep.PRE_ACTIVATION and not torch.is_grad_enabled():
        keep = Keep.INPUT
    return cast(
        Tensor, _Experts.call(x.to(compute_dtype(x)), residual, weights, plan, lora, keep, *parameters)
    )


class _Route(Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, live: Tensor | None, top_k: int, normalize: bool, needs_load: bool
    ) -> Any:
        chosen, weights, load = kernels.route_forward(logits, live, top_k, normalize, needs_load)
        ctx.save_for_backward(logits, chosen, weights)
        ctx.normalize, ctx.has_load = normalize, needs_load
        return chosen, weights, load

    @staticmethod
    def backward(ctx: Any, _: Tensor, grad_weights: Tensor, grad_load: Tensor) -> Gradients:
        grad_logits = kernels.route_backward(
            *ctx.saved_tensors, grad_weights, grad_load if ctx.has_load else None, ctx.normalize
        )
        return grad_logits, None, None, None, None


class _Experts(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weights: Tensor,
        plan: tuple[Tensor, ...],
        lora: list[float],
        keep: Keep,
        *parameters: Tensor | None,
    ) -> Any:
        keeps = keep is Keep.PRE_ACTIVATION and any(ctx.needs_input_grad)
        y, pre_activation = (
            (x, None)
            if keep is Keep.INPUT_ALONE
            else kernels.experts_forward(x, residual, weights, plan, parameters, lora, keeps)
        )
        ctx.save_for_backward(x, pre_activation if keeps else None, weights, *plan, *parameters)
        ctx.lora, ctx.sinks, ctx.plan_size = lora, Sinks(parameters), len(plan)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, pre_activation, weights, *rest = ctx.saved_tensors
        plan, parameters = rest[: ctx.plan_size], rest[ctx.plan_size :]
        sinks, modes, returned = ctx.sinks.open()
        grad_x, grad_weights = kernels.experts_backward(
            grad_y, x, pre_activation, weights, plan, parameters, ctx.lora, sinks, modes
        )
        grad_residual = grad_y if ctx.needs_input_grad[1] else None
        return grad_x.view_as(x), grad_residual, grad_weights, None, None, None, *returned
