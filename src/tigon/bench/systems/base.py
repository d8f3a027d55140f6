"""What the measurement asks of a system."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from transformers import PreTrainedModel

from tigon.bench.samples import StepSamples
from tigon.bench.workloads import Case
from tigon.config.step_settings import StepSettings


@dataclass(frozen=True)
class Setting:
    """The choices that change a system's speed and memory, and not what it computes."""

    checkpointing: bool = False
    one_sample_at_a_time: bool = False


class Outcome(NamedTuple):
    loss: torch.Tensor
    grad_norm: torch.Tensor


class Trainer(Protocol):
    def prepare(self, samples: StepSamples) -> Callable[[], Outcome]:
        """Does a data loader's work now, and returns the step that is left to time."""


class System(ABC):
    name: str

    def settings(self, case: Case) -> list[Setting]:
        """Those that could be fastest. One that runs out of memory is tried again with checkpointing."""
        return [Setting()]

    @abstractmethod
    def describe(self, case: Case, setting: Setting) -> str: ...

    @abstractmethod
    def trainer(self, model: PreTrainedModel, case: Case, setting: Setting, device: torch.device) -> Trainer:
        """Takes a stock model, and may change it in place."""


def step_settings(case: Case) -> StepSettings:
    """The one statement of what trains and how, which the peers follow too."""
    return StepSettings(
        method=case.workload.lora,
        precision=case.precision,
        fp8=case.fp8,
        freeze_vision_tower=case.workload.freeze_vision_tower,
        freeze_multi_modal_projector=False,
        deepstack_is_projector=True,
    )
