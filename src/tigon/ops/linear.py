"""Projections, with the activation before them and the residual add after them."""

from collections.abc import Sequence
from typing import Any, Literal, cast

from torch import Tensor

from tigon.ops.function import Function, Gradients
from tigon.ops.layer import Block, Layer, projection_spec
from tigon.ops.library import kernels
from tigon.ops.segments import Segment

# The gated activations take their input as [gate | up].
Activation = Literal["none", "swiglu", "geglu", "gelu_tanh", "gelu_erf"]


def linear_block(segments: Sequence[Segment], before: Activation = "none") -> Block:
    return Block("linear", {"activation": before, "projection": projection_spec(segments)}, (), [segments])


def linear(
    x: Tensor, segments: Sequence[Segment], *, before: Activation = "none", residual: Tensor | None = None
) -> Tensor:
    """Computes residual + before(x) @ weights.T + biases. The activation's output is not saved."""
    return Layer(linear_block(segments, before))(x, residual=residual).y


def activation(x: Tensor, kind: Activation, scales: Tensor | None = None) -> Tensor:
    """Applies the activation, and multiplies each row of the result by its fp32 entry in `scales`."""
    return cast(Tensor, _Activation.call(x, kind, scales))


class _Activation(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kind: str, scales: Tensor | None) -> Any:
        ctx.save_for_backward(x, scales)
        ctx.kind = kind
        return kernels.activation_forward(x, kind, scales)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, scales = ctx.saved_tensors
        grad_x, grad_scales = kernels.activation_backward(grad_y, x, ctx.kind, scales)
        return grad_x.view_as(x), None, None if scales is None else grad_scales.view_as(scales)
