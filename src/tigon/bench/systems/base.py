"""The interface that each system implements for the benchmark of training steps."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from transformers import PreTrainedModel

from tigon.bench.samples import StepSamples
from tigon.bench.weights import random_model
from tigon.bench.workloads import Case
from tigon.config.step_settings import StepSettings
from tigon.profile.stock_loop import StepOutput


@dataclass(frozen=True)
class Setting:
    """The choices that change a system's speed and memory, and not what it computes."""

    checkpointing: bool = False
    one_sample_at_a_time: bool = False


class TrainingLoop(Protocol):
    """One system's training loop, bound to a model."""

    def prepare(self, samples: StepSamples) -> Callable[[], StepOutput]:
        """Does a data loader's work now, and returns the step that is left to time."""


class System(ABC):
    """Tigon or one of its peers."""

    name: str

    def settings(self, case: Case) -> list[Setting]:
        """Returns the settings that could be fastest. One that does not fit is retried with checkpointing."""
        return [Setting()]

    def model(self, case: Case, device: torch.device) -> PreTrainedModel:
        """Returns the workload's model, with the weights that every system gets, or refuses the case."""
        return random_model(case.workload.architecture, device)

    @abstractmethod
    def describe(self, case: Case, setting: Setting) -> str:
        """Returns the setting in words, for the result."""

    @abstractmethod
    def trainer(
        self, model: PreTrainedModel, case: Case, setting: Setting, device: torch.device
    ) -> TrainingLoop:
        """Returns the system's loop on a stock model, which it may change in place."""


def step_settings(case: Case) -> StepSettings:
    """Returns what trains and how. Tigon and the peers all follow these settings."""
    return StepSettings(
        method=case.workload.lora,
        precision=case.precision,
        fp8=case.fp8,
        freeze_vision_tower=case.workload.freeze_vision_tower,
        freeze_multi_modal_projector=False,
        deepstack_is_projector=True,
    )
