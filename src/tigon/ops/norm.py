"""RMSNorm and LayerNorm: alone, after a residual add, or before a projection."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor

from tigon.ops.fp8 import functions as fp8_functions
from tigon.ops.function import Function, Gradients
from tigon.ops.library import compute_dtype, kernels
from tigon.ops.segments import Segment, flatten
from tigon.ops.sinks import Sinks


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    kind: Literal["rms", "rms_from_one", "layer"] = "rms"  # rms_from_one scales by 1 + weight.
    bias: Tensor | None = None


def norm(x: Tensor, config: Norm) -> Tensor:
    return cast(Tensor, _Norm.call(x, None, config, x.dtype, config.weight, config.bias))


def add_norm(x: Tensor, delta: Tensor, config: Norm) -> tuple[Tensor, Tensor]:
    """Returns norm(x + delta) in delta's dtype, and x + delta in x's."""
    return cast(tuple[Tensor, Tensor], _Norm.call(x, delta, config, delta.dtype, config.weight, config.bias))


def norm_linear(x: Tensor, config: Norm, segments: Sequence[Segment]) -> tuple[Tensor, Tensor]:
    """Returns the projection of norm(x), and x again. norm(x) is not saved for the backward pass.

    Continue the residual from that second result, so that its gradient is added inside the norm's kernel.
    """
    parameters, lora = flatten(segments)
    rest = (lora, config.weight, config.bias, *parameters)
    if fp8_functions.in_fp8(segments):
        settings, weights = (config.eps, config.kind, compute_dtype(x)), fp8_functions.Weights.of(segments)
        return cast(tuple[Tensor, Tensor], fp8_functions.NormLinear.call(x, settings, weights, *rest))
    return cast(tuple[Tensor, Tensor], _NormLinear.call(x, config, compute_dtype(x), *rest))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return norm(x, Norm(weight, eps))


def add_rms_norm(x: Tensor, delta: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return add_norm(x, delta, Norm(weight, eps))


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
    return norm(x, Norm(weight, eps, kind="layer", bias=bias))


class _Norm(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        delta: Tensor | None,
        config: Norm,
        dtype: torch.dtype,
        *parameters: Tensor | None,
    ) -> Any:
        y, total, moments = kernels.norm_forward(x, delta, parameters, config.eps, config.kind, dtype)
        ctx.save_for_backward(x if delta is None else total, moments, *parameters)
        ctx.kind, ctx.sinks, ctx.shape = config.kind, Sinks(parameters), x.shape
        return y if delta is None else (y, total)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_total: Tensor | None = None) -> Gradients:
        total, moments, *parameters = ctx.saved_tensors
        sinks, modes, returned = ctx.sinks.open()
        grad_x = kernels.norm_backward(
            grad_y, grad_total, total, moments, parameters, ctx.kind, sinks, modes
        ).view(ctx.shape)
        return grad_x, None if grad_total is None else grad_x, None, None, *returned


class _NormLinear(Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, config: Norm, dtype: torch.dtype, lora: list[float], *parameters: Tensor | None
    ) -> Any:
        y, moments, low_rank = kernels.norm_linear_forward(
            x, parameters, lora, config.eps, config.kind, dtype
        )
        ctx.save_for_backward(x, moments, low_rank, *parameters)
        ctx.kind, ctx.lora, ctx.sinks = config.kind, lora, Sinks(parameters)
        return y, x

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_residual: Tensor) -> Gradients:
        x, moments, low_rank, *parameters = ctx.saved_tensors
        sinks, modes, returned = ctx.sinks.open()
        grad_x = kernels.norm_linear_backward(
            grad_y, grad_residual, x, moments, low_rank, parameters, ctx.lora, ctx.kind, sinks, modes
        )
        return grad_x.view_as(x), None, None, None, *returned
