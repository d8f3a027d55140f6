"""A run's length, its learning rates and when it saves and evaluates, as transformers' Trainer has them."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from transformers import get_scheduler

from tigon.config.keys.output import Strategy
from tigon.config.schema import TrainConfig
from tigon.errors import TigonError

_TRAINER_INTERVAL = 500  # The steps between log entries, and so between evaluations, in Trainer's defaults.
_ROUND_INTERVALS = (2, 5, 10, 20, 50, 100, 200, _TRAINER_INTERVAL)
_FEWEST_LOG_ENTRIES = 100


@dataclass(frozen=True)
class Interval:
    """When to save or to evaluate. Unless that is never, it is also after the last step."""

    strategy: Strategy
    steps: int
    total_steps: int

    def is_due(self, step: int, epoch_before: float, epoch_after: float) -> bool:
        """Whether it is time after `step`, which took the run from one fractional epoch to the other."""
        if self.strategy == "no":
            return False
        is_on_interval = (
            step % self.steps == 0 if self.strategy == "steps" else int(epoch_after) > int(epoch_before)
        )
        return is_on_interval or step == self.total_steps


@dataclass(frozen=True)
class Schedule:
    """The number of steps of a run, the learning rate of each, and when to log, save and evaluate."""

    total_steps: int
    warmup_steps: int
    logging_steps: int
    learning_rate: float
    factor_after: Callable[[int], float]  # From the number of steps done to the share of the full rate.
    saving: Interval
    evaluation: Interval

    def factor(self, step: int) -> float:
        """The share of the full learning rate that `step`, counted from 1, trains with."""
        return float(self.factor_after(step - 1))


def total_steps(config: TrainConfig, steps_per_epoch: int) -> int:
    """Returns the length of a run."""
    return config.max_steps if config.max_steps > 0 else math.ceil(config.num_train_epochs * steps_per_epoch)


def plan_schedule(config: TrainConfig, steps_per_epoch: int) -> Schedule:
    """Resolves a config's epochs, ratios and scheduler into a schedule in steps."""
    total = total_steps(config, steps_per_epoch)
    warmup = _steps(config.warmup_steps, total) or math.ceil(config.warmup_ratio * total)
    if config.lr_scheduler_type == "constant":
        warmup = 0

    # transformers builds its schedules around an optimizer, of which they read only the rate.
    dummy_optimizer = torch.optim.SGD([torch.zeros(())], lr=config.learning_rate)
    arguments = config.lr_scheduler_kwargs or {}
    try:
        scheduler = get_scheduler(config.lr_scheduler_type, dummy_optimizer, warmup, total, arguments)
        factor_after = scheduler.lr_lambdas[0]
        float(factor_after(total - 1))  # Some arguments are first used after the warm-up.
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise TigonError(
            f"lr_scheduler_type: {config.lr_scheduler_type} cannot run with lr_scheduler_kwargs: "
            f"{arguments}: {error}"
        ) from error
    eval_steps = config.eval_steps or config.logging_steps or _TRAINER_INTERVAL
    return Schedule(
        total,
        warmup,
        _steps(config.logging_steps, total) if config.logging_steps else _default_logging_steps(total),
        config.learning_rate,
        factor_after,
        Interval(config.save_strategy, _steps(config.save_steps, total), total),
        Interval(config.eval_strategy, _steps(eval_steps, total), total),
    )


def _steps(count_or_share: float, total: int) -> int:
    return int(count_or_share) if count_or_share >= 1 else math.ceil(count_or_share * total)


def _default_logging_steps(total: int) -> int:
    """Returns the longest round interval that still gives the loss curve enough points."""
    return max((steps for steps in _ROUND_INTERVALS if steps * _FEWEST_LOG_ENTRIES <= total), default=1)
