"""The bytes of MXFP8 operands, against the same rounding and layout in plain PyTorch."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tigon.ops.fp8.recipes import copy_bytes
from tigon.ops.fp8.state import WeightCopy
from tigon.reference.compare import MeasuredError, count_wrong
from tigon.reference.inputs import normal
from tigon.reference.plain_mxfp8 import cast_to_mxfp8, swizzle

# From a matrix to its data and its swizzled scales.
Cast = Callable[[Tensor], tuple[Tensor, Tensor]]


def plain_cast(matrix: Tensor) -> tuple[Tensor, Tensor]:
    data, scales = cast_to_mxfp8(matrix)
    return data, swizzle(scales)


def buffer_of(matrices: Sequence[Tensor], cast: Cast = plain_cast) -> Tensor:
    """The bytes of equal groups: all their scales, and then all their data."""
    data, scales = zip(*(cast(matrix.contiguous()) for matrix in matrices), strict=True)
    return torch.cat([each.view(torch.uint8).flatten() for each in (*scales, *data)])


def check_mxfp8_weights(
    device: torch.device,
    dtype: torch.dtype = torch.bfloat16,
    shapes: Sequence[Sequence[int]] = ((3, 160, 96),),
    cast: Cast = plain_cast,
) -> list[MeasuredError]:
    """The magnitudes within a block span E4M3's whole range, and some blocks are zero or nearly so."""
    weights = [
        (normal(device, torch.float32, *shape, scale=4.0).exp2() * normal(device, torch.float32, *shape))
        for shape in shapes
    ]
    weights[0][..., :32, :32] = 0
    weights[-1][..., -32:, -32:] *= 2.0**-128
    # Every value is a bf16 one, since torchao's fp32 logarithm can misjudge an amax just above a bound.
    weights = [weight.bfloat16().to(dtype) for weight in weights]
    copy = torch.full((copy_bytes(weights, "mxfp8"),), 0xFF, dtype=torch.uint8, device=device)
    rowwise, columnwise = WeightCopy(weights, copy, "mxfp8").refreshed().cpu().chunk(2)
    stack = torch.cat(weights, -2).cpu()
    matrices = stack.view(-1, *stack.shape[-2:])
    return [
        count_wrong("rowwise", rowwise, buffer_of(matrices.unbind(), cast)),
        count_wrong("columnwise", columnwise, buffer_of(matrices.mT.unbind(), cast)),
    ]
