"""A product with FP8's roundings, in plain PyTorch and torch's own 8-bit dtypes."""

from typing import Any, cast

import torch
from torch import Tensor

from tigon.ops.function import Function, Gradients

_LONGEST_SUM = 2048  # csrc/kernels/gemm/fp8.h
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def fp8_product(x: Tensor, weight: Tensor) -> Tensor:
    return cast(Tensor, _Product.call(x, weight))


def scale_for(peak: Tensor, dtype: torch.dtype) -> Tensor:
    """The least power of two that brings it within the dtype's range."""
    fraction, exponent = torch.frexp(peak.double() / torch.finfo(dtype).max)
    exponent = (exponent - (fraction == 0.5).int()).where(peak > 0, -100).clamp_min(-100)
    return torch.ldexp(torch.ones_like(fraction), exponent)


def encoded(values: Tensor, dtype: torch.dtype, by_row: bool) -> tuple[Tensor, Tensor]:
    """The codes and their scales, in fp64."""
    peaks = values.abs().amax(1, keepdim=True)
    scales = scale_for(peaks if by_row or not len(values) else peaks.max(), dtype)
    return (values / scales).float().to(dtype).double(), scales


class _Product(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Any:
        codes, scales = encoded(x, E4M3, by_row=True)
        rounded = torch.mul(*encoded(weight, E4M3, by_row=False))
        ctx.save_for_backward(codes, scales, rounded)
        return ((codes * scales) @ rounded.T).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        codes, scales, rounded = ctx.saved_tensors
        by_row = torch.mul(*encoded(grad_y, E4M3, by_row=True))
        folded = torch.mul(*encoded(grad_y * scales, E5M2, by_row=False))
        stretches = zip(folded.split(_LONGEST_SUM), codes.split(_LONGEST_SUM), strict=True)
        grad_weight = sum((left.T @ right).to(grad_y.dtype) for left, right in stretches)
        return (by_row @ rounded).to(grad_y.dtype), cast(Tensor, grad_weight)
