"""Frozen weights in 8 or 4 bits.

Such a parameter keeps its shape and dtype, for PEFT and for all that counts, but holds a single NaN, so
that code which overlooks this cannot go unnoticed. Operators get its packed form, from `weight_of`.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn

from tigon.ops.library import kernels
from tigon.ops.segments import QUANTIZED_BLOCK

_BITS, _PACKED = "_tigon_bits", "_tigon_packed"
_PROJECTION = re.compile(r"\.layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z)(\.weight)?$")


def can_quantize(name: str, parameter: Tensor) -> bool:
    """The text layers' projections and experts. Routers and gates are small, and decide too much."""
    return bool(_PROJECTION.search(name)) and parameter.shape[-1] % QUANTIZED_BLOCK == 0


def mark(parameter: Tensor, bits: int) -> None:
    setattr(parameter, _BITS, bits)


def bits_of(parameter: Tensor) -> int:
    """0 unless it is marked."""
    return getattr(parameter, _BITS, 0)


def pack(parameter: Tensor, values: Tensor) -> None:
    """`values` may be a rank's part of it."""
    packed = kernels.quantize(values, bits_of(parameter))
    # As a parameter, it is never taken for an activation that can be offloaded.
    setattr(parameter, _PACKED, nn.Parameter(packed, requires_grad=False))
    parameter.data = torch.full((), torch.nan, dtype=parameter.dtype, device=values.device).expand(
        values.shape
    )


def as_operand(parameter: Tensor) -> Tensor:
    return getattr(parameter, _PACKED, parameter)


def expanded_bytes(layers: Any, dtype: torch.dtype) -> int:
    """The most that operators hold of such weights at once, in the `dtype` of their products."""
    sizes = (sum(p.numel() for p in layer.parameters() if hasattr(p, _PACKED)) for layer in layers)
    return max(sizes) * dtype.itemsize
