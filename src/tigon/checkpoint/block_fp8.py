"""Checkpoints in FP8 with a scale for each block of a matrix, as Qwen releases them."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from tigon.errors import TigonError

CONFIG_KEY = "quantization_config"
SCALE_SUFFIX = "_scale_inv"  # Despite the name, it multiplies.


def block_of(config: Mapping[str, object], folder: Path) -> tuple[int, int] | None:
    """Its height and width, or None if the model is not quantised. Other kinds are refused."""
    if not (described := config.get(CONFIG_KEY)):
        return None
    match described:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if (
            min(rows, columns) > 0
        ):
            return rows, columns
    raise TigonError(
        f"{folder} holds a quantised model that is not block-scaled FP8. Use its bf16 release, with "
        "quantization_bit if it must be small."
    )


def scale_shape(shape: torch.Size, block: tuple[int, int]) -> tuple[int, ...]:
    return (*shape[:-2], *(-(-size // side) for size, side in zip(shape[-2:], block, strict=False)))


def expand(codes: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    """To bf16, a matrix at a time, so that a bank of experts is never held in fp32."""
    values = torch.empty(codes.shape, dtype=torch.bfloat16)
    rows, columns = codes.shape[-2:]
    matrices = (each.view(-1, *each.shape[-2:]) for each in (values, codes, scales))
    for out, matrix, own in zip(*matrices, strict=True):
        each = own.float().repeat_interleave(block[1], 1)[:, :columns].repeat_interleave(block[0], 0)[:rows]
        out.copy_(each.mul_(matrix.float()))
    return values
