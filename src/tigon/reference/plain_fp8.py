"""A linear layer that rounds as the FP8 GEMMs do, in plain PyTorch with torch's own FP8 dtypes."""

from typing import Any, cast

import torch
from torch import Tensor

from tigon.ops.function import Function, Gradients

_MAX_ACCUMULATED_ROWS = 2048  # As in csrc/kernels/gemm/fp8.h.
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def fp8_linear(x: Tensor, weight: Tensor) -> Tensor:
    return cast(Tensor, _Fp8Linear.call(x, weight))


def scale_for(amax: Tensor, dtype: torch.dtype, min_exponent: int = -100) -> Tensor:
    """The smallest power of two that brings the amax within the dtype's range."""
    fraction, exponent = torch.frexp(amax.double() / torch.finfo(dtype).max)
    exponent = (exponent - (fraction == 0.5).int()).where(amax > 0, min_exponent).clamp_min(min_exponent)
    return torch.ldexp(torch.ones_like(fraction), exponent)


def cast_to_fp8(values: Tensor, dtype: torch.dtype, per_row: bool) -> tuple[Tensor, Tensor]:
    """Casts the values to FP8, and returns the FP8 values and their scales, both in fp64."""
    amaxes = values.abs().amax(1, keepdim=True)
    scales = scale_for(amaxes if per_row or not len(values) else amaxes.max(), dtype)
    return (values / scales).float().to(dtype).double(), scales


class _Fp8Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Any:
        x_fp8, scales = cast_to_fp8(x, E4M3, per_row=True)
        rounded_weight = torch.mul(*cast_to_fp8(weight, E4M3, per_row=False))
        ctx.save_for_backward(x_fp8, scales, rounded_weight)
        return ((x_fp8 * scales) @ rounded_weight.T).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x_fp8, scales, rounded_weight = ctx.saved_tensors
        rowwise = torch.mul(*cast_to_fp8(grad_y, E4M3, per_row=True))
        prescaled = torch.mul(*cast_to_fp8(grad_y * scales, E5M2, per_row=False))
        chunks = zip(prescaled.split(_MAX_ACCUMULATED_ROWS), x_fp8.split(_MAX_ACCUMULATED_ROWS), strict=True)
        grad_weight = sum((left.T @ right).to(grad_y.dtype) for left, right in chunks)
        return (rowwise @ rounded_weight).to(grad_y.dtype), cast(Tensor, grad_weight)
