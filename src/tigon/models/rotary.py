"""Rotary tables. Their frequencies come from the config, because a model cast to bf16 has rounded its own."""

from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tigon import ops
from tigon.models.families import Family, head_size, rotated_size


class Rotary:
    def __init__(self, frequencies: Tensor, axes: list[int], scale: float = 1.0) -> None:
        self._on_host = (frequencies, torch.tensor(axes, dtype=torch.int32, device="cpu"))
        self._scale = scale
        self._on_device: dict[torch.device, list[Tensor]] = {}

    def table(self, positions: Tensor) -> Tensor:
        """From int32 [axes, tokens]. A single row of positions serves for all three axes."""
        device = positions.device
        if device not in self._on_device:
            self._on_device[device] = [tensor.to(device, non_blocking=True) for tensor in self._on_host]
        frequencies, axis = self._on_device[device]
        return ops.rotary_table(
            positions.expand(3, -1) if len(positions) == 1 else positions, frequencies, axis, self._scale
        )


def text_rotary(config: PreTrainedConfig, family: Family) -> Rotary:
    rope = cast(dict[str, Any], config.rope_parameters)
    if rope["rope_type"] == "default":
        frequencies, scale = _geometric(rope["rope_theta"], rotated_size(config)), 1.0
    else:
        with torch.device("cpu"):
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    # Height and width take every third frequency until their sections are used up; time has the rest.
    sections = rope.get("mrope_section", family.rope_sections) if family.rope_sections else (0, 0, 0)
    return Rotary(
        frequencies, [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(len(frequencies))], scale
    )


def vision_rotary(config: PreTrainedConfig) -> Rotary:
    theta = (getattr(config, "rope_parameters", None) or {}).get("rope_theta", 10000.0)
    frequencies = _geometric(theta, head_size(config) // 2)
    return Rotary(frequencies.repeat(2), [0] * len(frequencies) + [1] * len(frequencies))


def stock_tables(self: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """`rotary_emb.forward`, so that decoding turns by the same angles as training."""
    positions = position_ids[None] if position_ids.dim() == 2 else position_ids
    cos, sin = (
        self.tigon_rotary.table(positions.flatten(1).int())
        .to(x.dtype)
        .unflatten(0, positions.shape[1:])
        .chunk(2, -1)
    )
    return torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)


def _geometric(theta: float, size: int) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, size, 2, dtype=torch.float32, device="cpu") / size)
