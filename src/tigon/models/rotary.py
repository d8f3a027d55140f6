"""Rotary tables, from the frequencies that a model's rotary embedding holds.

A model that was cast to bf16 has rounded its `inv_freq`. A frequency that is only a rounding of the one
that the config gives is therefore taken from the config, in fp32.
"""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from tigon import ops
from tigon.errors import TigonError
from tigon.models.families.requirements import ROPE_TYPES
from tigon.models.patch.modules import (
    has_own_hooks,
    has_stock_forward,
    is_patched,
    is_stock_function,
    is_wrapped_since,
    overridden_method,
)
from tigon.models.patch.padding import Padding
from tigon.models.spec import ModelSpec, head_size, rotated_size

_NO_SECTIONS = (0, 0, 0)
_POWER_ERROR = 1e-6  # A GPU and a CPU may differ by this much in the power that gives a frequency.


class Rotary:
    """Builds tables of RoPE's cosines and sines.

    `sections` are M-RoPE's numbers of frequencies for time, height and width. The vision tower has None:
    there height and width each take every frequency.
    """

    def __init__(self, frequencies: Tensor, sections: Sequence[int] | None, scale: float = 1.0) -> None:
        self._frequencies = frequencies if sections else frequencies.repeat(2)
        self._sections = None if sections is None else tuple(sections)
        self._scale = scale
        self._on_device: dict[object, list[Tensor]] = {}

    def table(self, positions: Tensor, module: Any = None) -> Tensor:
        """The table for int32 [axes, tokens] positions. A single row of them serves for all three axes.

        With `module`, the stock rotary embedding, the table follows any change to its buffer or attributes.
        """
        sections, scale = self._sections, getattr(module, "attention_scaling", self._scale)
        if module is not None and sections not in (None, _NO_SECTIONS):
            sections = tuple(module.mrope_section)
        frequencies, lows, highs, axis = self._constants(positions.device, sections)
        if module is not None:
            held = module.inv_freq.detach().to(positions.device, torch.float32)
            if (held := held if sections else held.repeat(2)).shape != frequencies.shape:
                raise TigonError(
                    f"{type(module).__name__}.inv_freq has shape {list(module.inv_freq.shape)}, which does "
                    "not fit the head size in the model's config."
                )
            # The choice is made on the device, so that nothing is read back.
            frequencies = frequencies.where((held.clamp(lows, highs) == held).any(0), held)
        return ops.rotary_table(
            positions.expand(3, -1) if len(positions) == 1 else positions, frequencies, axis, float(scale)
        )

    def _constants(self, device: torch.device, sections: tuple[int, ...] | None) -> list[Tensor]:
        if (device, sections) not in self._on_device:
            exact, count = self._frequencies, len(self._frequencies)
            roundings = torch.stack([exact, exact.bfloat16().float(), exact.half().float()])
            # Height and width take every third frequency until their sections are used up; time has the rest.
            axes = [
                2 * i // count if sections is None else i % 3 if i < 3 * sections[i % 3] else 0
                for i in range(count)
            ]
            bounds = roundings * (1 - _POWER_ERROR), roundings * (1 + _POWER_ERROR)
            constants = exact, *bounds, torch.tensor(axes, dtype=torch.int32, device="cpu")
            self._on_device[device, sections] = [each.to(device, non_blocking=True) for each in constants]
        return self._on_device[device, sections]


def text_rotary(config: PreTrainedConfig, spec: ModelSpec) -> Rotary:
    """The text stack's RoPE, from its config."""
    rope = cast(dict[str, Any], config.rope_parameters)
    if rope["rope_type"] == "default":
        frequencies, scale = _geometric(rope["rope_theta"], rotated_size(config)), 1.0
    else:
        with torch.device("cpu"):
            frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    sections = rope.get("mrope_section", spec.mrope_section) if spec.mrope_section else _NO_SECTIONS
    return Rotary(frequencies, sections, scale)


def vision_rotary(config: PreTrainedConfig) -> Rotary:
    """The vision tower's RoPE, from its config."""
    theta = (getattr(config, "rope_parameters", None) or {}).get("rope_theta", 10000.0)
    return Rotary(_geometric(theta, head_size(config) // 2), None)


def is_customised(module: Any) -> bool:
    """Whether a rotary embedding's buffer and attributes no longer say what it returns."""
    return (
        has_own_hooks(module)
        or not has_stock_forward(module)
        or (is_patched(module) and is_wrapped_since(module))
        or _needs_own_code(module)
    )


def text_table(module: Any, positions: Tensor, padding: Padding, *, has_axes: bool) -> Tensor:
    """The table for a call with transformers' arguments. A customised rotary embedding is called for it."""
    if is_patched(module) and not is_customised(module):
        return cast(Tensor, module.tigon_rotary.table(positions, module))
    rows = torch.stack([padding.place(axis, 0) for axis in positions]).long()
    # The module reads only the device and the dtype of its first argument.
    like = torch.zeros((), dtype=torch.float32, device=positions.device).expand(*padding.shape, 1)
    tables = module(like, rows.expand(3, -1, -1) if has_axes else rows[0])
    first, second = torch.stack([each.expand(*padding.shape, -1) for each in tables], 2).float().chunk(2, -1)
    if first.requires_grad or not torch.equal(first, second):
        raise TigonError(
            f"{type(module).__name__} returns angles that train, or that differ between the halves of a "
            "head, and Tigon's kernels compute neither. Use the stock model."
        )
    return padding.remove(first.flatten(2))


def stock_tables(self: Any, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The rotary embedding's `forward`, so that transformers' decoding uses the same angles as training."""
    if _needs_own_code(self):
        return type(self).forward(self, x, position_ids)  # type: ignore[no-any-return]
    positions = position_ids[None] if position_ids.dim() == 2 else position_ids
    cos, sin = (
        self.tigon_rotary.table(positions.flatten(1).int(), self)
        .to(x.dtype)
        .unflatten(0, positions.shape[1:])
        .chunk(2, -1)
    )
    return torch.cat([cos, cos], -1), torch.cat([sin, sin], -1)


def _needs_own_code(module: Any) -> bool:
    return (
        getattr(module, "rope_type", "default") not in (*ROPE_TYPES, "axial")
        or not is_stock_function(type(module).forward)
        or overridden_method(module, "recomposition_frequencies", "apply_interleaved_mrope") is not None
    )


def _geometric(theta: float, size: int) -> Tensor:
    return 1.0 / theta ** (torch.arange(0, size, 2, dtype=torch.float32, device="cpu") / size)
