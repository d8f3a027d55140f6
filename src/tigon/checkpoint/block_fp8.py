"""Reads checkpoints that store FP8 weights with one scale per block, as Qwen releases them."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from tigon.errors import TigonError

CONFIG_KEY = "quantization_config"
SCALE_SUFFIX = "_scale_inv"  # Despite its name, this scale is multiplied in.


def block_shape_of(config: Mapping[str, object], folder: Path) -> tuple[int, int] | None:
    """Returns the block's height and width, or None for an unquantised model. Other formats are refused."""
    if not (quantization := config.get(CONFIG_KEY)):
        return None
    match quantization:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if (
            min(rows, columns) > 0
        ):
            return rows, columns
    raise TigonError(
        f"{folder} holds a quantised model that is not block-scaled FP8. Use its bf16 release, with "
        "quantization_bit if it must be small."
    )


def scale_shape(shape: torch.Size, block: tuple[int, int]) -> tuple[int, ...]:
    """Returns the shape of the scales that belong to a weight of this shape."""
    return (*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block, strict=False)))


def dequantize(fp8_data: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    """Converts to bf16 one matrix at a time, so that a layer's expert weights are never all in fp32."""
    values = torch.empty(fp8_data.shape, dtype=torch.bfloat16)
    rows, columns = fp8_data.shape[-2:]
    matrices = (each.view(-1, *each.shape[-2:]) for each in (values, fp8_data, scales))
    for out, matrix, block_scales in zip(*matrices, strict=True):
        per_column = block_scales.float().repeat_interleave(block[1], 1)[:, :columns]
        per_element = per_column.repeat_interleave(block[0], 0)[:rows]
        out.copy_(per_element.mul_(matrix.float()))
    return values
