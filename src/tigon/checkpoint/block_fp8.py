"""Reads and writes FP8 weights with one scale per block, as Qwen releases them."""

from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor

from tigon.errors import TigonError
from tigon.models.locations import Role, locate
from tigon.models.spec import ModelSpec

CONFIG_KEY = "quantization_config"
SCALE_SUFFIX = "_scale_inv"  # Despite its name, this scale is multiplied in.
DTYPE = torch.float8_e4m3fn
BLOCK = 128  # This is the side of the blocks that are written.

_LARGEST = torch.finfo(DTYPE).max


def block_shape_of(config: Mapping[str, object], folder: Path) -> tuple[int, int] | None:
    """Returns the block's height and width, or None for an unquantised model. Other formats are refused."""
    if not (quantization := config.get(CONFIG_KEY)):
        return None
    match quantization:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if (
            min(rows, columns) > 0
        ):
            return rows, columns
    method = quantization.get("quant_method") if isinstance(quantization, Mapping) else None
    raise TigonError(
        f"{folder} holds a quantised model that is not block-scaled FP8: its quant_method is {method!r}. "
        "Use its bf16 release, with quantization_bit if it must be small."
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


def quantize(values: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the FP8 data and the fp32 scales of matrices whose sides are multiples of `BLOCK`."""
    blocks = values.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK)).to(torch.float32, copy=True)
    # A GPU divides by a constant through its reciprocal, so this multiplies to get the same bits everywhere.
    scales = blocks.abs().amax((-3, -1), keepdim=True).mul_(1 / _LARGEST)
    scales.masked_fill_(scales < torch.finfo(torch.float32).tiny, 1)
    data = blocks.div_(scales).clamp_(-_LARGEST, _LARGEST).to(DTYPE)
    return data.reshape(values.shape), scales.squeeze(-3, -1)


def names_to_quantize(shapes: Mapping[str, torch.Size], spec: ModelSpec) -> set[str]:
    """Returns the text layers' projections and experts, and refuses a model that blocks do not tile."""
    names = set()
    for name, shape in shapes.items():
        location = locate(spec, name)
        if len(shape) < 2 or not (location.low_precision or location.role is Role.EXPERTS):
            continue
        # Servers fuse and split these matrices, so a partial block would take its neighbour's scale.
        # A stacked gate_up_proj has the sides of its down_proj, with one doubled, so that covers its halves.
        if any(side % BLOCK for side in shape[-2:]):
            raise TigonError(
                f"export_format: fp8 needs matrices whose sides are multiples of {BLOCK}, and {name} is "
                f"{list(shape)}. Use export_format: merged."
            )
        names.add(name)
    return names


def quantization_config(shapes: Mapping[str, torch.Size], quantized: Collection[str]) -> dict[str, object]:
    """Returns the entry of config.json that tells a loader which modules are FP8."""
    kept = (name for name, shape in shapes.items() if len(shape) > 1 and name not in quantized)
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "modules_to_not_convert": sorted({"lm_head", *(name.removesuffix(".weight") for name in kept)}),
    }
