"""MXFP8's rounding and its layout of scales, in plain PyTorch with torch's own FP8 dtypes."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from tigon.ops.function import Function, Gradients
from tigon.reference.plain_fp8 import E4M3, scale_for

BLOCK = 32
_E8M0_BIAS = 127


def mxfp8_linear(x: Tensor, weight: Tensor) -> Tensor:
    return cast(Tensor, _Mxfp8Linear.call(x, weight))


def cast_to_mxfp8(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the E4M3 data of a matrix whose rows are padded to whole blocks, and each block's E8M0 byte."""
    blocks = _padded(values.double(), 1, BLOCK).unflatten(1, (-1, BLOCK))
    scales = scale_for(blocks.abs().amax(2, keepdim=True), E4M3, min_exponent=-_E8M0_BIAS)
    exponents = torch.frexp(scales).exponent - 1
    data = torch.where(exponents > -_E8M0_BIAS, blocks / scales, blocks)
    return data.float().to(E4M3).flatten(1), (exponents + _E8M0_BIAS).to(torch.uint8).squeeze(2)


def dequantize(data: Tensor, scales: Tensor) -> Tensor:
    """The fp64 values of what `cast_to_mxfp8` returns."""
    return data.double() * (scales.double() - _E8M0_BIAS).exp2().repeat_interleave(BLOCK, 1)


def swizzle(scales: Tensor) -> Tensor:
    """Flattens scales into cuBLAS's tiles of 128 x 4, within which rows 32 apart become adjacent."""
    tiles = _padded(scales, 128, 4).unflatten(1, (-1, 4)).unflatten(0, (-1, 4, 32))
    return torch.flatten(tiles.permute(0, 3, 2, 1, 4))


def _padded(matrix: Tensor, row_multiple: int, col_multiple: int) -> Tensor:
    rows, cols = matrix.shape
    return functional.pad(matrix, (0, -cols % col_multiple, 0, -rows % row_multiple))


def _gemm(a: Tensor, b: Tensor) -> Tensor:
    """a @ b.T, with both rounded in blocks along K."""
    return (dequantize(*cast_to_mxfp8(a)) @ dequantize(*cast_to_mxfp8(b)).T).to(a.dtype)


class _Mxfp8Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Any:
        ctx.save_for_backward(x, weight)
        return _gemm(x, weight)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        return _gemm(grad_y, weight.T), _gemm(grad_y.T, x.T)
