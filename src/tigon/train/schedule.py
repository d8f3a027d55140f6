"""How long a run is and its learning rate at each step, as transformers' Trainer has them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import get_scheduler

from tigon.errors import TigonError
from tigon.train.config import TrainConfig


@dataclass(frozen=True)
class Schedule:
    total_steps: int
    warmup_steps: int
    logging_steps: int
    learning_rate: float
    factor_after: Callable[[int], float]  # From the number of steps done to the share of the full rate.

    def factor(self, step: int) -> float:
        """The share of the full learning rate that `step`, counted from 1, trains with."""
        return float(self.factor_after(step - 1))


def plan_schedule(config: TrainConfig, steps_per_epoch: int) -> Schedule:
    total = config.max_steps if config.max_steps > 0 else math.ceil(config.num_train_epochs * steps_per_epoch)
    warmup = _steps(config.warmup_steps, total) or math.ceil(config.warmup_ratio * total)
    if config.lr_scheduler_type == "constant":
        warmup = 0

    # transformers builds its schedules around an optimizer, of which they read only the rate.
    stand_in = torch.optim.SGD([torch.zeros(())], lr=config.learning_rate)
    arguments = config.lr_scheduler_kwargs or {}
    try:
        scheduler = get_scheduler(config.lr_scheduler_type, stand_in, warmup, total, arguments)
        factor_after = scheduler.lr_lambdas[0]
        float(factor_after(total - 1))  # Some arguments are first used after the warm-up.
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise TigonError(
            f"lr_scheduler_type: {config.lr_scheduler_type} cannot run with lr_scheduler_kwargs: "
            f"{arguments}: {error}"
        ) from error
    return Schedule(total, warmup, _steps(config.logging_steps, total), config.learning_rate, factor_after)


def _steps(count_or_share: float, total: int) -> int:
    return int(count_or_share) if count_or_share >= 1 else math.ceil(count_or_share * total)
