"""A norm, two projections with an activation between them, and the residual add, as one block."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from tigon.ops.fp8 import functions as fp8_functions
from tigon.ops.function import Function, Gradients, Keep
from tigon.ops.library import compute_dtype, kernels
from tigon.ops.linear import Activation
from tigon.ops.norm import Norm
from tigon.ops.segments import TENSORS_PER_SEGMENT, Segment, flatten
from tigon.ops.sinks import Sinks


def mlp(
    x: Tensor,
    how: Norm,
    up: Sequence[Segment],
    kind: Activation,
    down: Segment,
    keep: Keep = Keep.PRE_ACTIVATION,
) -> Tensor:
    """x + down(activation(up(norm(x))))."""
    (first, first_lora), (second, second_lora) = flatten(up), flatten([down])
    widening = (first_lora, how.eps, how.kind, compute_dtype(x), kind)
    if keep is Keep.PRE_ACTIVATION and not torch.is_grad_enabled():
        keep = Keep.INPUT
    parameters = (how.weight, how.bias, *first, *second)
    if fp8_functions.in_fp8([*up, down]):
        settings = (first_lora + second_lora, *widening[1:])
        weights = fp8_functions.Weights.of(up), fp8_functions.Weights.of([down])
        return cast(Tensor, fp8_functions.Mlp.call(x, settings, weights, keep, *parameters))
    return cast(Tensor, _Mlp.call(x, widening, second_lora, keep, *parameters))


class _Mlp(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        widening: tuple[object, ...],
        lora: list[float],
        keep: Keep,
        *parameters: Tensor | None,
    ) -> Any:
        first, second = parameters[:-TENSORS_PER_SEGMENT], parameters[-TENSORS_PER_SEGMENT:]
        ctx.widening, ctx.lora, ctx.sinks = widening, lora, (Sinks(first), Sinks(second))
        ctx.save_for_backward(x, None, None, *parameters)
        if keep is Keep.INPUT_ALONE:
            return x
        keeps = keep is Keep.PRE_ACTIVATION and any(ctx.needs_input_grad)
        wide, activated, moments = kernels.norm_linear_activate(x, first, *widening, keeps)
        if keeps:
            ctx.save_for_backward(x, moments, wide, *parameters)
        return kernels.linear_forward(activated, x, second, lora, "none")

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, moments, wide, *parameters = ctx.saved_tensors
        first, second = parameters[:-TENSORS_PER_SEGMENT], parameters[-TENSORS_PER_SEGMENT:]
        first_lora, _, norm_kind, _, kind = ctx.widening
        if wide is None:
            wide, moments = kernels.norm_linear_activate(x, first, *ctx.widening, True)[::2]
        sinks, modes, grad_second = ctx.sinks[1].open()
        grad_wide = kernels.linear_backward(grad_y, wide, second, ctx.lora, kind, True, sinks, modes)
        del wide
        sinks, modes, grad_first = ctx.sinks[0].open()
        grad_x = kernels.norm_linear_backward(
            grad_wide, grad_y, x, moments, first, first_lora, norm_kind, sinks, modes
        )
        return grad_x.view_as(x), None, None, None, *grad_first, *grad_second
