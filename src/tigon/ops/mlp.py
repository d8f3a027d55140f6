"""A norm, two projections with an activation between them, and the residual add, as one block."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from tigon.ops.fp8 import functions as fp8_functions
from tigon.ops.function import Function, Gradients, SaveMode
from tigon.ops.library import compute_dtype, kernels
from tigon.ops.linear import Activation
from tigon.ops.norm import Norm
from tigon.ops.segments import TENSORS_PER_SEGMENT, Segment, flatten
from tigon.ops.sinks import Sinks


def mlp(
    x: Tensor,
    norm: Norm,
    up: Sequence[Segment],
    kind: Activation,
    down: Segment,
    save: SaveMode = SaveMode.PRE_ACTIVATION,
) -> Tensor:
    """Computes x + down(activation(up(norm(x))))."""
    (first, first_lora), (second, second_lora) = flatten(up), flatten([down])
    up_options = (first_lora, norm.eps, norm.kind, compute_dtype(x), kind)
    if save is SaveMode.PRE_ACTIVATION and not torch.is_grad_enabled():
        save = SaveMode.INPUT
    parameters = (norm.weight, norm.bias, *first, *second)
    if fp8_functions.in_fp8([*up, down]):
        settings = (first_lora + second_lora, *up_options[1:])
        weights = fp8_functions.Weights.of(up), fp8_functions.Weights.of([down])
        return cast(Tensor, fp8_functions.Mlp.call(x, settings, weights, save, *parameters))
    return cast(Tensor, _Mlp.call(x, up_options, second_lora, save, *parameters))


class _Mlp(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        up_options: tuple[object, ...],
        lora: list[float],
        save: SaveMode,
        *parameters: Tensor | None,
    ) -> Any:
        first, second = parameters[:-TENSORS_PER_SEGMENT], parameters[-TENSORS_PER_SEGMENT:]
        ctx.up_options, ctx.lora, ctx.sinks = up_options, lora, (Sinks(first), Sinks(second))
        ctx.save_for_backward(x, None, None, None, None, *parameters)
        if save is SaveMode.INPUT_NO_OUTPUT:
            return x
        saves = save is SaveMode.PRE_ACTIVATION and any(ctx.needs_input_grad)
        pre_activation, activated, moments, up_low_rank = kernels.norm_linear_activate(
            x, first, *up_options, saves
        )
        y, down_low_rank = kernels.linear_forward(activated, x, second, lora, "none")
        if saves:
            ctx.save_for_backward(x, moments, pre_activation, up_low_rank, down_low_rank, *parameters)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, moments, pre_activation, up_low_rank, down_low_rank, *parameters = ctx.saved_tensors
        first, second = parameters[:-TENSORS_PER_SEGMENT], parameters[-TENSORS_PER_SEGMENT:]
        first_lora, _, norm_kind, _, kind = ctx.up_options
        if pre_activation is None:
            pre_activation, activated, moments, up_low_rank = kernels.norm_linear_activate(
                x, first, *ctx.up_options, True
            )
            del activated
        sinks, modes, grad_second = ctx.sinks[1].open()
        grad_pre_activation = kernels.linear_backward(
            grad_y, pre_activation, down_low_rank, second, ctx.lora, kind, True, sinks, modes
        )
        del pre_activation
        sinks, modes, grad_first = ctx.sinks[0].open()
        grad_x = kernels.norm_linear_backward(
            grad_pre_activation, grad_y, x, moments, up_low_rank, first, first_lora, norm_kind, sinks, modes
        )
        return grad_x.view_as(x), None, None, None, *grad_first, *grad_second
