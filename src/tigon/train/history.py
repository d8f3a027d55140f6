"""What each step did, and the run's log in the form of Trainer's trainer_state.json."""

import math
from dataclasses import dataclass
from statistics import fmean


@dataclass(frozen=True)
class StepRecord:
    number: int
    epoch: float
    learning_rate: float
    tokens: int
    flops: float
    loss: float
    grad_norm: float  # Before clipping.

    @property
    def skipped(self) -> bool:
        """The optimizer leaves the weights alone when the gradient is not finite."""
        return not math.isfinite(self.grad_norm)


class History:
    def __init__(self, total_steps: int, logging_steps: int) -> None:
        self.total_steps = total_steps
        self.logging_steps = logging_steps
        self.entries: list[dict[str, float | None]] = []
        self.skipped_steps = 0
        self.tokens = 0
        self._flops = 0.0
        self._unlogged: list[StepRecord] = []

    def logs(self, step: int) -> bool:
        return step % self.logging_steps == 0 or step == self.total_steps

    def add(self, record: StepRecord) -> None:
        self.skipped_steps += record.skipped
        self.tokens += record.tokens
        self._flops += record.flops
        self._unlogged.append(record)
        if self.logs(record.number):
            self.entries.append(_entry(self._unlogged))
            self._unlogged = []

    def trainer_state(self, train_batch_size: int) -> dict[str, object]:
        last = self.entries[-1]
        return {
            "epoch": last["epoch"],
            "global_step": last["step"],
            "max_steps": self.total_steps,
            "num_train_epochs": math.ceil(last["epoch"] or 0),
            "logging_steps": self.logging_steps,
            "train_batch_size": train_batch_size,
            "num_input_tokens_seen": self.tokens,
            "total_flos": self._flops,
            "log_history": self.entries,
        }


def _entry(records: list[StepRecord]) -> dict[str, float | None]:
    """As in Trainer, the loss is the mean since the last entry and the rest is the latest step's."""
    taken = [record for record in records if not record.skipped]
    losses = [record.loss for record in taken if math.isfinite(record.loss)]
    entry = {
        "loss": fmean(losses) if losses else None,  # JSON has no NaN.
        "grad_norm": taken[-1].grad_norm if taken else None,
        "learning_rate": records[-1].learning_rate,
        "epoch": records[-1].epoch,
        "step": records[-1].number,
    }
    if len(taken) < len(records):
        entry["skipped_steps"] = len(records) - len(taken)
    return entry
