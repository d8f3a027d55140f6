"""Projections, with the activation before them and the residual add after them."""

from collections.abc import Sequence
from typing import Any, Literal, cast

from torch import Tensor

from tigon.ops.fp8 import functions as fp8_functions
from tigon.ops.function import Function, Gradients
from tigon.ops.library import compute_dtype, kernels
from tigon.ops.segments import Segment, flatten
from tigon.ops.sinks import Sinks

# The gated activations take their input as [gate | up].
Activation = Literal["none", "swiglu", "geglu", "gelu_tanh", "gelu_erf"]


def linear(
    x: Tensor, segments: Sequence[Segment], *, before: Activation = "none", residual: Tensor | None = None
) -> Tensor:
    """Computes residual + before(x) @ weights.T + biases. The activation's output is not saved."""
    parameters, lora = flatten(segments)
    x = x.to(compute_dtype(x))
    if fp8_functions.in_fp8(segments):
        x, weights = x if before == "none" else activation(x, before), fp8_functions.Weights.of(segments)
        return cast(Tensor, fp8_functions.Linear.call(x, residual, weights, lora, *parameters))
    return cast(Tensor, _Linear.call(x, residual, before, lora, *parameters))


def activation(x: Tensor, kind: Activation, scales: Tensor | None = None) -> Tensor:
    """Applies the activation, and multiplies each row of the result by its fp32 entry in `scales`."""
    return cast(Tensor, _Activation.call(x, kind, scales))


def _as_matrices(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    return [t.flatten(1) if t is not None and t.dim() > 2 else t for t in tensors]


class _Linear(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        before: str,
        lora: list[float],
        *parameters: Tensor | None,
    ) -> Any:
        y, low_rank = kernels.linear_forward(x, residual, _as_matrices(parameters), lora, before)
        ctx.save_for_backward(x, low_rank, *parameters)
        ctx.before, ctx.lora, ctx.sinks = before, lora, Sinks(parameters)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, low_rank, *parameters = ctx.saved_tensors
        needs_x, needs_residual = ctx.needs_input_grad[:2]
        sinks, modes, returned = ctx.sinks.open()
        matrices = _as_matrices(parameters)
        grad_x = kernels.linear_backward(
            grad_y, x, low_rank, matrices, ctx.lora, ctx.before, needs_x, _as_matrices(sinks), modes
        )
        grad_residual = grad_y if needs_residual else None
        return grad_x.view_as(x) if needs_x else None, grad_residual, None, None, *returned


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
