"""A norm, two projections with an activation between them, and the residual add, as one block."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from tigon.ops.function import Function, Gradients
from tigon.ops.library import compute_dtype, kernels
from tigon.ops.linear import Activation, Segment
from tigon.ops.norm import Norm
from tigon.ops.sinks import Sinks


def mlp(x: Tensor, how: Norm, up: Sequence[Segment], kind: Activation, down: Segment) -> Tensor:
    """x + down(activation(up(norm(x)))). It keeps x and the activation's input, if anything trains."""
    parameters = (how.weight, how.bias, *(tensor for segment in up for tensor in segment), *down)
    return cast(Tensor, _Mlp.call(x, how, kind, torch.is_grad_enabled(), *parameters))


class _Mlp(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, how: Norm, kind: str, recording: bool, *parameters: Tensor | None
    ) -> Any:
        first, second = parameters[:-2], parameters[-2:]
        keeps = recording and any(ctx.needs_input_grad)
        wide, activated, moments = kernels.norm_linear_activate(
            x, first, how.eps, how.centered, compute_dtype(x), kind, keeps
        )
        ctx.save_for_backward(x, moments, wide, *parameters)
        ctx.centered, ctx.kind, ctx.sinks = how.centered, kind, (Sinks(first), Sinks(second))
        return kernels.linear_forward(activated, x, second, "none")

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, moments, wide, *parameters = ctx.saved_tensors
        sinks, modes, second = ctx.sinks[1].open()
        grad_wide = kernels.linear_backward(grad_y, wide, parameters[-2:], ctx.kind, True, sinks, modes)
        sinks, modes, first = ctx.sinks[0].open()
        grad_x = kernels.norm_linear_backward(
            grad_wide, grad_y, x, moments, parameters[:-2], ctx.centered, sinks, modes
        )
        return grad_x.view_as(x), None, None, None, *first, *second
