"""Ends a run with a failing status when its rewards keep failing, since it learns next to nothing."""

from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from tigon.data.batching.loader import LoadedStep, Loads
from tigon.data.batching.order import PlannedStep
from tigon.errors import SharedError
from tigon.rewards.runner import RewardRunner

_FAILING_SHARE = 0.75  # Of the completions of a step, or of a run.


@dataclass
class FailureStreak:
    """Counts the latest steps in which most completions got no reward. All ranks count alike."""

    most_steps: int
    steps: int = 0
    fault: str = ""

    def add(self, failed_share: float, faults: Sequence[str]) -> None:
        """A step without completions has a share of NaN, and changes nothing."""
        if failed_share >= _FAILING_SHARE:
            self.steps, self.fault = self.steps + 1, faults[-1]
        elif failed_share < _FAILING_SHARE:
            self.steps = 0

    def check(self, step: int) -> None:
        if self.steps >= self.most_steps:
            raise SharedError(
                f"In {self.steps} steps in a row, up to step {step}, at least {_FAILING_SHARE:.0%} of the "
                "completions got no reward, which reaches max_skipped_steps. Fix the reward, and go on from "
                f"the checkpoint of that step. The last failure was for {self.fault}"
            )


@dataclass(frozen=True)
class RewardedLoader:
    """Loads GRPO's prompts, tells the rewards how far the run is, and stops the run when they keep failing.

    The training loop saves a checkpoint when its data raises, because that happens between two steps.
    """

    prompts: Loads
    judge: RewardRunner
    streak: FailureStreak

    def load(self, steps: Iterable[PlannedStep]) -> Generator[LoadedStep, None, None]:
        with closing(self.prompts.load(steps)) as loaded:
            for planned, asked in loaded:
                self.judge.trainer_state |= {"global_step": planned.number - 1, "epoch": planned.epoch}
                yield planned, asked
                self.streak.check(planned.number)


def require_rewards(entries: Iterable[Mapping[str, Any]]) -> None:
    """Raises if most completions got no reward. `entries` are a run's log, or an evaluation's figures."""
    shares = [entry["reward_failures"] for entry in entries if entry.get("reward_failures") is not None]
    if shares and (share := fmean(shares)) >= _FAILING_SHARE:
        raise SharedError(
            f"{share:.0%} of the completions got no reward, so the result means little. Fix the causes that "
            "were reported with their rows, and start again."
        )
