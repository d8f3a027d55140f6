"""Fits each micro-batch into the device, with the memory model in csrc/plan."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from tigon.config.step_settings import OffloadSetting, RecomputeSetting, StepSettings
from tigon.metrics.flops import BatchCounts
from tigon.models.recompute import Recompute
from tigon.ops.library import kernel_path, kernels
from tigon.plan.choice import Gathering, describe_saving
from tigon.plan.shapes import Load, model_shape, reached_blocks, text_of


class Portion(NamedTuple):
    """What one rank has of a model and of each micro-batch. After `layers`, as in csrc/plan/portion.h."""

    layers: Sequence[int] | None = None
    is_first: bool = True
    is_last: bool = True
    sharing: int = 1
    tp_size: int = 1
    expert_ranks: int = 1
    in_flight: int = 1


@dataclass(frozen=True)
class Plan:
    levels: dict[nn.Module, Recompute]  # of the blocks that repeat something
    offloads: bool
    needed_bytes: int
    fits: bool
    keeps_states: bool = False  # of the delta rule

    def __str__(self) -> str:
        return describe_saving(Counter(self.levels.values()), self.offloads)


def asked_level(recompute: RecomputeSetting) -> int | None:
    return None if recompute == "auto" else Recompute[recompute.upper()].value


def asked_offload(offload: OffloadSetting, what: OffloadSetting) -> bool | None:
    return None if offload == "auto" else offload in (what, "all")


class Planner:
    """It reads `requires_grad` once, at construction."""

    def __init__(
        self, model: Any, settings: StepSettings, device: torch.device, portion: Portion | None = None
    ) -> None:
        portion = portion or Portion()
        text = text_of(model)
        tower = getattr(model.model, "visual", None) if portion.is_first else None
        layers = [text.layers[index] for index in portion.layers or range(len(text.layers))]
        self.blocks: list[nn.Module] = [*(tower.blocks if tower else ()), *layers]
        reached, vision_blocks = reached_blocks(model)
        self._layers = reached if portion.layers is None else layers
        self._vision_blocks = vision_blocks if tower else []
        self._shape = model_shape(
            model,
            self._layers,
            len(self._vision_blocks),
            is_fp32=settings.precision == "fp32",
            on_hopper=kernel_path(device) == "hopper",
        )
        self._portion = [int(each) for each in portion[1:]]
        # Offloading follows one micro-batch at a time.
        offloads = portion.in_flight == 1 and asked_offload(settings.offload, "activations")
        self._asked = asked_level(settings.recompute), offloads

    def plan(self, batch: BatchCounts, room: int) -> Plan:
        levels, offloads, keeps_states, needed = kernels.plan_saving(*self._question(batch, room))
        blocks = [*self._layers, *(self._vision_blocks if batch.frame_lengths else ())]
        raised = {block: Recompute(level) for block, level in zip(blocks, levels, strict=True) if level}
        return Plan(raised, offloads, needed, needed <= room, keeps_states)

    def gathering(self, batch: BatchCounts, room: int, whole_bytes: int, block_bytes: int) -> Gathering:
        """Either may be 0, if staying gathered so is not on offer."""
        return Gathering(kernels.plan_gathering(*self._question(batch, room), [whole_bytes, block_bytes]))

    def _question(self, batch: BatchCounts, room: int) -> tuple[object, ...]:
        load = Load.of(batch.labelled, batch.sample_lengths, batch.frame_lengths)
        return self._shape, list(load), self._portion, room, *self._asked
