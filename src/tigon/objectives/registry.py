"""Finds the objective that a config or a step's settings select."""

from typing import Any

from tigon.config.schema import TrainConfig
from tigon.config.step_settings import SftSettings, StepSettings
from tigon.objectives.base import Objective
from tigon.objectives.dpo import Dpo
from tigon.objectives.grpo import Grpo
from tigon.objectives.pt import Pretraining
from tigon.objectives.sft import Sft


def objective_of(source: TrainConfig | StepSettings) -> Objective[Any]:
    """Returns the objective of a run or of a step."""
    if source.policy:
        return Grpo(source.policy)
    if source.preference:
        return Dpo(source.preference)
    if isinstance(source, StepSettings):
        return Sft(SftSettings(source.dynamic_loss))
    return (Pretraining if source.stage == "pt" else Sft)(SftSettings(source.use_dft_loss))
