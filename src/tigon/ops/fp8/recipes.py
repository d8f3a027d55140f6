"""The two FP8 recipes: the sizes of their operands, and the kernels that a device runs them on.

"fp8" has a scale for each token and each weight matrix, and "mxfp8" has one for each block of 32 values. The
layouts are defined in csrc/kernels/fp8/fp8.h and csrc/kernels/mxfp8/mxfp8.h.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from tigon.ops.library import kernels

Recipe = Literal["fp8", "mxfp8"]

TILE_ROWS = 16
MX_BLOCK = 32
_MX_TILE = 128
_TRANSPOSE_ALIGNMENT = 128
# Both sides of a weight must be multiples of this.
ALIGNMENT: dict[Recipe, int] = {"fp8": TILE_ROWS, "mxfp8": MX_BLOCK}


def gemm_kernels(recipe: Recipe, device: torch.device, *, grouped: bool = False) -> str:
    """What runs the dense or the grouped GEMMs: sm90, torch, emulated, or none on a device such as meta."""
    if device.type not in ("cpu", "cuda"):
        return "none"
    return str(kernels.fp8_kernels(torch.empty(0, device=device), recipe, grouped))


def leaves_experts_in_bf16(recipe: Recipe, device: torch.device) -> bool:
    """Whether the device has dense FP8 GEMMs but no grouped ones. Emulating those would be slow."""
    return (
        gemm_kernels(recipe, device) == "torch" and gemm_kernels(recipe, device, grouped=True) == "emulated"
    )


def copy_bytes(weights: Sequence[Tensor], recipe: Recipe = "fp8") -> int:
    """The size of these weights' FP8 copy, which holds both layouts and their scales or amaxes."""
    *experts, _, cols = weights[0].shape
    groups, rows = experts[0] if experts else 1, sum(weight.shape[-2] for weight in weights)
    scales = 2 * _mx_scale_bytes(_ceil_div(rows, _MX_TILE), cols) if recipe == "mxfp8" else 4
    return groups * (2 * rows * cols + scales)


def columnwise_shape(
    recipe: Recipe, device: torch.device, rows: int, cols: int, experts: int = 0
) -> tuple[int, ...]:
    """The shape of the bytes of an activation's or a gradient's columnwise layout."""
    if recipe == "fp8":
        if gemm_kernels(recipe, device, grouped=bool(experts)) == "torch":
            return cols, _ceil_div(rows, _TRANSPOSE_ALIGNMENT) * _TRANSPOSE_ALIGNMENT
        return _ceil_div(rows, TILE_ROWS), cols, TILE_ROWS
    tiles = rows // _MX_TILE + experts if experts else _ceil_div(rows, _MX_TILE)
    blocks = tiles * _MX_TILE // MX_BLOCK if experts else _ceil_div(rows, MX_BLOCK)
    return _mx_scale_bytes(tiles, cols) // MX_BLOCK + blocks * cols, MX_BLOCK


def _mx_scale_bytes(row_tiles: int, cols: int) -> int:
    return row_tiles * _ceil_div(cols, _MX_TILE) * _MX_TILE**2 // MX_BLOCK


def _ceil_div(value: int, divisor: int) -> int:
    return -(-value // divisor)
