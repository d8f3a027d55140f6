"""Frozen weights in 8 or 4 bits.

A quantised parameter keeps its shape and dtype, for PEFT and for code that counts parameters. Its storage is
a single NaN, so that code which reads it by mistake fails visibly. Operators get its packed form from
`weight_of`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from tigon.models.locations import locate
from tigon.models.spec import ModelSpec
from tigon.ops.library import kernels
from tigon.ops.segments import QUANTIZED_BLOCK

_BITS, _PACKED = "_tigon_bits", "_tigon_packed"


def can_quantize(spec: ModelSpec, name: str, parameter: Tensor) -> bool:
    """Whether this is a weight of the text layers' projections or experts that divides into blocks."""
    return locate(spec, name).low_precision and parameter.shape[-1] % QUANTIZED_BLOCK == 0


def mark(parameter: Tensor, bits: int) -> None:
    """Marks a parameter to be quantised when its values are loaded."""
    setattr(parameter, _BITS, bits)


def bits_of(parameter: Tensor) -> int:
    """The bits of a marked parameter, and 0 for any other."""
    return getattr(parameter, _BITS, 0)


def pack(parameter: Tensor, values: Tensor) -> None:
    """Quantises `values` into a marked parameter. They may be only this rank's shard of it."""
    packed = kernels.quantize(values, bits_of(parameter))
    # As a parameter, it is never taken for an activation that can be offloaded.
    setattr(parameter, _PACKED, nn.Parameter(packed, requires_grad=False))
    parameter.data = torch.full((), torch.nan, dtype=parameter.dtype, device=values.device).expand(
        values.shape
    )


def as_operand(parameter: Tensor) -> Tensor:
    """The packed form of a quantised parameter, and any other parameter as it is."""
    return getattr(parameter, _PACKED, parameter)


def expanded_bytes(layers: Any, dtype: torch.dtype) -> int:
    """The most bytes of dequantised weights that operators hold at once, for GEMMs in `dtype`."""
    sizes = (sum(p.numel() for p in layer.parameters() if hasattr(p, _PACKED)) for layer in layers)
    return max(sizes) * dtype.itemsize
