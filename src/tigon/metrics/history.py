"""What each step did, and the run's log in the form of Trainer's trainer_state.json."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

LogEntry = dict[str, Any]


@dataclass(frozen=True)
class StepRecord:
    number: int
    epoch: float
    learning_rate: float
    tokens: int
    flops: float
    loss: float
    grad_norm: float  # Before clipping.
    samples: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)

    @property
    def skipped(self) -> bool:
        """The optimizer leaves the weights alone when the gradient is not finite."""
        return not math.isfinite(self.grad_norm)


@dataclass
class Totals:
    tokens: int = 0
    samples: int = 0
    flops: float = 0.0
    loss: float = 0.0  # Summed over `steps_with_loss`.
    steps_with_loss: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0


class Mark(NamedTuple):
    """How far the run was when an entry was logged. It is kept apart, so that equal runs have equal logs."""

    seconds: float
    tokens: int


class History:
    def __init__(self, total_steps: int, logging_steps: int, benchmark_marks: Sequence[str] = ()) -> None:
        self.total_steps = total_steps
        self.logging_steps = logging_steps
        # For every file of figures, so that none passes for those of a real run.
        self.disclaimer = {"benchmark_only": ", ".join(benchmark_marks)} if benchmark_marks else {}
        self.step, self.epoch = 0, 0.0
        self.totals = Totals()
        self.entries: list[LogEntry] = []
        self.marks: list[Mark] = []  # One for each entry.
        self._unlogged: list[LogEntry] = []
        self._started = time.perf_counter()

    @property
    def seconds(self) -> float:
        """Of training, with that before a resume."""
        return time.perf_counter() - self._started

    def logs(self, step: int) -> bool:
        return step % self.logging_steps == 0 or step == self.total_steps

    def add(self, record: StepRecord) -> None:
        self.step, self.epoch = record.number, record.epoch
        totals = self.totals
        totals.tokens += record.tokens
        totals.samples += record.samples
        totals.flops += record.flops
        totals.skipped_steps += record.skipped
        totals.skipped_in_a_row = totals.skipped_in_a_row + 1 if record.skipped else 0
        figures = {"loss": record.loss, "grad_norm": record.grad_norm, **record.metrics}
        if not record.tokens:  # All its rows were bad.
            figures = {"loss": math.nan, "grad_norm": record.grad_norm}
        if not record.skipped and math.isfinite(figures["loss"]):
            totals.loss += record.loss
            totals.steps_with_loss += 1
        self._unlogged.append(for_json(figures) | {"learning_rate": record.learning_rate})
        if self.logs(record.number):
            self.flush()

    def flush(self) -> None:
        """Logs the steps since the last entry, if there are any."""
        if self._unlogged:
            self._log(_summary(self._unlogged))
            self._unlogged = []

    def add_evaluation(self, figures: Mapping[str, float]) -> None:
        self._log(for_json(figures))

    def trainer_state(self, train_batch_size: int) -> dict[str, object]:
        return {
            # TrainerState refuses to load a key that it does not know.
            **({"trial_params": self.disclaimer} if self.disclaimer else {}),
            "epoch": self.epoch,
            "global_step": self.step,
            "max_steps": self.total_steps,
            "num_train_epochs": math.ceil(self.epoch),
            "logging_steps": self.logging_steps,
            "train_batch_size": train_batch_size,
            "num_input_tokens_seen": self.totals.tokens,
            "total_flos": self.totals.flops,
            "log_history": list(self.entries),
        }

    def snapshot(self) -> dict[str, object]:
        """As JSON that later steps do not change."""
        return {
            "step": self.step,
            "epoch": self.epoch,
            "seconds": self.seconds,
            "totals": asdict(self.totals),
            "entries": list(self.entries),
            "marks": list(self.marks),
            "unlogged": list(self._unlogged),
        }

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        self.step, self.epoch = int(snapshot["step"]), float(snapshot["epoch"])
        self._started = time.perf_counter() - snapshot["seconds"]
        self.totals = Totals(**snapshot["totals"])
        self.entries, self._unlogged = list(snapshot["entries"]), list(snapshot["unlogged"])
        self.marks = [Mark(*mark) for mark in snapshot["marks"]]

    def _log(self, figures: LogEntry) -> None:
        self.entries.append(figures | {"epoch": self.epoch, "step": self.step})
        self.marks.append(Mark(self.seconds, self.totals.tokens))


def for_json(figures: Mapping[str, float]) -> LogEntry:
    """JSON has no NaN."""
    return {name: float(value) if math.isfinite(value) else None for name, value in figures.items()}


def _summary(steps: list[LogEntry]) -> LogEntry:
    """As in Trainer, loss and metrics are means since the last entry, and the rest is the latest step's."""
    taken = [step for step in steps if step["grad_norm"] is not None]
    names = dict.fromkeys(name for step in steps for name in step)
    entry = {name: _mean(step.get(name) for step in taken) for name in names}
    entry["grad_norm"] = taken[-1]["grad_norm"] if taken else None
    entry["learning_rate"] = steps[-1]["learning_rate"]
    if len(taken) < len(steps):
        entry["skipped_steps"] = len(steps) - len(taken)
    return entry


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
