"""RMSNorm and LayerNorm: alone, after a residual add, or before a projection."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor

from tigon.ops.function import Function, Gradients
from tigon.ops.layer import Block, Layer, projection_spec
from tigon.ops.library import compute_dtype, kernels
from tigon.ops.segments import Segment
from tigon.ops.sinks import Sinks


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    kind: Literal["rms", "rms_from_one", "layer"] = "rms"  # rms_from_one scales by 1 + weight.
    bias: Tensor | None = None


def norm(x: Tensor, config: Norm) -> Tensor:
    return cast(Tensor, _Norm.call(x, None, config, x.dtype, False, config.weight, config.bias))


def add_norm(x: Tensor, delta: Tensor | None, config: Norm) -> tuple[Tensor, Tensor]:
    """Returns norm(x + delta) in delta's dtype, or without a delta in that of GEMMs, and x + delta in x's.

    Continue the residual from that second result, so that its gradient is added inside the norm's kernel.
    """
    dtype = compute_dtype(x) if delta is None else delta.dtype
    return cast(tuple[Tensor, Tensor], _Norm.call(x, delta, config, dtype, True, config.weight, config.bias))


def norm_linear_block(config: Norm, segments: Sequence[Segment]) -> Block:
    """Neighbouring segments of one precision share their GEMMs."""
    runs = [list(run) for _, run in groupby(segments, lambda segment: segment.fp8)]
    spec = {"norm": config.kind, "eps": float(config.eps), "projections": list(map(projection_spec, runs))}
    return Block("norm_linear", spec, (config.weight, config.bias), runs)


def norm_linear(x: Tensor, config: Norm, segments: Sequence[Segment]) -> tuple[Tensor, Tensor]:
    """Returns the projection of norm(x), and x as the residual. norm(x) is not saved."""
    y, residual, *_ = Layer(norm_linear_block(config, segments))(x)
    return y, cast(Tensor, residual)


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
        returns_total: bool,
        *parameters: Tensor | None,
    ) -> Any:
        y, total, moments = kernels.norm_forward(x, delta, parameters, config.eps, config.kind, dtype)
        total = x if delta is None else total
        ctx.save_for_backward(total, moments, *parameters)
        ctx.kind, ctx.sinks, ctx.shape = config.kind, Sinks(parameters), x.shape
        return (y, total) if returns_total else y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_total: Tensor | None = None) -> Gradients:
        total, moments, *parameters = ctx.saved_tensors
        sinks, modes, returned = ctx.sinks.open()
        grad_x = kernels.norm_backward(
            grad_y, grad_total, total, moments, parameters, ctx.kind, sinks, modes
        ).view(ctx.shape)
        return grad_x, grad_x if ctx.needs_input_grad[1] else None, None, None, None, *returned
