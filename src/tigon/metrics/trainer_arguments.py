"""A config in the form of `TrainingArguments`, for callbacks that were written for transformers' Trainer."""

from dataclasses import MISSING, fields
from typing import Any

from tigon.config.schema import TrainConfig


class TrainerArguments:
    """Has the config's keys as attributes, and Trainer's defaults for the rest. It holds no secret.

    A real `TrainingArguments` would need accelerate, and would set up devices and process groups of its own.
    """

    def __init__(self, config: TrainConfig, **resolved: object) -> None:
        from transformers import TrainingArguments

        defaults = {
            each.name: each.default for each in fields(TrainingArguments) if each.default is not MISSING
        }
        self._settings = config.public_settings()
        own = {
            "run_name": run_name(config),
            "project": "tigon",
            "trackio_space_id": None,  # By default, some releases upload to a new Space.
        }
        vars(self).update(defaults | self._settings | own | resolved)

    def to_dict(self) -> dict[str, Any]:
        """Returns the settings that a tracking service records."""
        return dict(self._settings)

    to_sanitized_dict = to_dict


def run_name(config: TrainConfig) -> str:
    return config.run_name or config.output_dir.resolve().name
