"""Ends a run with a failing status when its rewards keep failing, since it can learn next to nothing."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tigon.data.batching.loader import LoadedStep, StepLoader
from tigon.data.batching.order import PlannedStep
from tigon.errors import SharedError
from tigon.rewards.runner import RewardRunner

_FAILING_FRACTION = 0.75  # A step or a run fails if this fraction of its completions has no reward.


@dataclass
class FailureStreak:
    """Counts the latest steps in which most completions got no reward. All ranks count the same."""

    max_steps: int
    steps: int = 0
    last_error: str = ""

    def add(self, failed_fraction: float, errors: Sequence[str]) -> None:
        """Records one step. A step without completions has a fraction of NaN, and changes nothing."""
        if failed_fraction >= _FAILING_FRACTION:
            self.steps, self.last_error = self.steps + 1, errors[-1]
        elif failed_fraction < _FAILING_FRACTION:
            self.steps = 0

    def check(self, step: int) -> None:
        """Raises if the streak has reached `max_steps`."""
        if self.steps >= self.max_steps:
            raise SharedError(
                f"In {self.steps} steps in a row, up to step {step}, at least {_FAILING_FRACTION:.0%} of the "
                "completions got no reward, which reaches max_skipped_steps. Fix the reward, and go on from "
                f"the checkpoint of that step. The last failure was for {self.last_error}"
            )


@dataclass(frozen=True)
class RolloutLoader:
    """Loads GRPO's prompts, tells the rewards how far the run is, and stops the run when they keep failing.

    The training loop saves a checkpoint when its data raises, because that happens between two steps.
    """

    prompts: StepLoader
    rewards: RewardRunner
    streak: FailureStreak

    def load(self, steps: Iterable[PlannedStep]) -> Generator[LoadedStep, None, None]:
        with closing(self.prompts.load(steps)) as loaded:
            for planned, prompts in loaded:
                self.rewards.trainer_state |= {"global_step": planned.number - 1, "epoch": planned.epoch}
                yield planned, prompts
                self.streak.check(planned.number)


def require_rewards(entries: Iterable[Mapping[str, Any]]) -> None:
    """Raises if most completions got no reward. `entries` are a run's log, or an evaluation's metrics."""
    fractions = [entry["reward_failures"] for entry in entries if entry.get("reward_failures") is not None]
    if fractions and (fraction := fmean(fractions)) >= _FAILING_FRACTION:
        raise SharedError(
            f"{fraction:.0%} of the completions got no reward, so the result means little. Fix the causes "
            "that were reported with their rows, and start again."
        )
