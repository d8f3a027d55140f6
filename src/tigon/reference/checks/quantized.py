"""Checks the 8-bit and NF4 quantisation kernels against the same rounding in plain PyTorch."""

import torch
from torch import Tensor

from tigon.ops.library import kernels
from tigon.ops.segments import QUANTIZED_BLOCK
from tigon.reference.compare import MeasuredError, count_wrong
from tigon.reference.inputs import normal

_BOUND = 2e-6  # This allows a few fp32 roundings of values up to about 4.


def check_quantizing(
    device: torch.device, dtype: torch.dtype, bits: int, shape: tuple[int, ...] = (37, 576)
) -> list[MeasuredError]:
    weight = normal(device, dtype, *shape)
    packed = kernels.quantize(weight, bits)
    in_fp32, in_bf16 = (
        kernels.dequantize(packed, each).view(shape) for each in (torch.float32, torch.bfloat16)
    )
    exact = weight.cpu().double()
    # The check compares distances, since a value midway between two levels may round to either.
    ours, nearest = ((each - exact).abs() for each in (in_fp32.cpu(), _rounded(exact, bits)))
    return [
        MeasuredError(
            "values", "largest distance from the nearest level's", float((ours - nearest).abs().max()), _BOUND
        ),
        count_wrong("values in bf16", in_bf16, in_fp32.bfloat16()),
    ]


def _rounded(weight: Tensor, bits: int) -> Tensor:
    levels = _nf4_levels() if bits == 4 else torch.arange(-127, 128, dtype=torch.float64) / 127
    blocks = weight.reshape(-1, QUANTIZED_BLOCK)
    scales = blocks.abs().amax(1, keepdim=True).bfloat16().double()
    return (levels[torch.bucketize(blocks / scales, (levels[1:] + levels[:-1]) / 2)] * scales).view_as(weight)


def _nf4_levels() -> Tensor:
    """NF4's levels, by definition: evenly spaced normal quantiles on each side of an exact 0."""
    edge = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(0.5, edge, n, dtype=torch.float64)) for n in (8, 9))
    levels: Tensor = torch.cat([-below.flip(0)[:-1], above]) / above[-1]
    return levels
