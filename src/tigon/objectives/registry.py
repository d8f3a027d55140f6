"""Finds the objective that a config or a step's settings select.

The objectives are discovered in this package's modules, so a new one needs no registration.
"""

import importlib
import pkgutil

from tigon import objectives
from tigon.config.schema import TrainConfig
from tigon.config.step_settings import StepSettings
from tigon.objectives.base import Objective
from tigon.objectives.sft import Sft


def _discover() -> dict[str, type[Objective]]:
    names = (f"{objectives.__name__}.{each.name}" for each in pkgutil.iter_modules(objectives.__path__))
    values = (value for name in names for value in vars(importlib.import_module(name)).values())
    classes = (each for each in values if isinstance(each, type) and issubclass(each, Objective))
    return {each.stage: each for each in classes if "stage" in vars(each)}


OBJECTIVES = _discover()


def objective_of(source: TrainConfig | StepSettings) -> Objective:
    """Returns the objective of a run or of a step."""
    if isinstance(source, TrainConfig):
        return OBJECTIVES[source.stage].from_config(source)
    objective = source.objective or Sft()
    assert isinstance(objective, Objective)
    return objective
