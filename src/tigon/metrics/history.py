"""Accumulates per-step metrics into the run's log, in the format of transformers' trainer_state.json."""

import math
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from statistics import fmean
from typing import Any, NamedTuple

LogEntry = dict[str, Any]


@dataclass(frozen=True)
class StepRecord:
    """The metrics of one finished optimizer step."""

    number: int
    epoch: float
    learning_rate: float
    tokens: int
    flops: float
    loss: float
    grad_norm: float  # This is the norm before clipping.
    samples: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)

    @property
    def skipped(self) -> bool:
        """Whether the optimizer skipped the update because the gradient was not finite."""
        return not math.isfinite(self.grad_norm)


@dataclass
class Totals:
    """Running sums over all of a run's steps."""

    tokens: int = 0
    samples: int = 0
    flops: float = 0.0
    loss: float = 0.0  # This is the sum over `steps_with_loss` steps.
    steps_with_loss: int = 0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0


class Timestamp(NamedTuple):
    """The run's progress when an entry was logged.

    It is kept out of the entry, so that equal runs have equal logs.
    """

    seconds: float
    tokens: int


class History:
    """The run's log entries and totals. One entry summarises `logging_steps` steps, or one evaluation."""

    def __init__(self, total_steps: int, logging_steps: int, benchmark_marks: Sequence[str] = ()) -> None:
        self.total_steps = total_steps
        self.logging_steps = logging_steps
        # Every file of metrics includes this, so that a benchmark is never mistaken for a real run.
        self.disclaimer = {"benchmark_only": ", ".join(benchmark_marks)} if benchmark_marks else {}
        self.step, self.epoch = 0, 0.0
        self.totals = Totals()
        self.entries: list[LogEntry] = []
        self.timestamps: list[Timestamp] = []  # There is one for each entry.
        self._unlogged: list[LogEntry] = []
        self._started = time.perf_counter()

    @property
    def seconds(self) -> float:
        """The training time so far, including the time before a resume."""
        return time.perf_counter() - self._started

    def logs(self, step: int) -> bool:
        """Returns whether an entry is logged after this step."""
        return step % self.logging_steps == 0 or step == self.total_steps

    def add(self, record: StepRecord) -> None:
        """Records a step, and logs an entry if one is due."""
        self.step, self.epoch = record.number, record.epoch
        totals = self.totals
        totals.tokens += record.tokens
        totals.samples += record.samples
        totals.flops += record.flops
        totals.skipped_steps += record.skipped
        totals.skipped_in_a_row = totals.skipped_in_a_row + 1 if record.skipped else 0
        metrics = {"loss": record.loss, "grad_norm": record.grad_norm, **record.metrics}
        if not record.tokens:  # Every row of this step was skipped as bad.
            metrics = {"loss": math.nan, "grad_norm": record.grad_norm}
        if not record.skipped and math.isfinite(metrics["loss"]):
            totals.loss += record.loss
            totals.steps_with_loss += 1
        self._unlogged.append(for_json(metrics) | {"learning_rate": record.learning_rate})
        if self.logs(record.number):
            self.flush()

    def flush(self) -> None:
        """Logs the steps since the last entry, if there are any."""
        if self._unlogged:
            self._log(_aggregate(self._unlogged))
            self._unlogged = []

    def add_evaluation(self, metrics: Mapping[str, float]) -> None:
        """Logs an evaluation's metrics as an entry of their own."""
        self._log(for_json(metrics))

    def trainer_state(self, train_batch_size: int) -> dict[str, object]:
        """Returns the contents of trainer_state.json."""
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
        """Returns the state to checkpoint, as JSON values that later steps do not change."""
        return {
            "step": self.step,
            "epoch": self.epoch,
            "seconds": self.seconds,
            "totals": asdict(self.totals),
            "entries": list(self.entries),
            "marks": list(self.timestamps),
            "unlogged": list(self._unlogged),
        }

    def restore(self, snapshot: Mapping[str, Any]) -> None:
        """Restores the state that `snapshot` returned."""
        self.step, self.epoch = int(snapshot["step"]), float(snapshot["epoch"])
        self._started = time.perf_counter() - snapshot["seconds"]
        self.totals = Totals(**snapshot["totals"])
        self.entries, self._unlogged = list(snapshot["entries"]), list(snapshot["unlogged"])
        self.timestamps = [Timestamp(*mark) for mark in snapshot["marks"]]

    def _log(self, metrics: LogEntry) -> None:
        self.entries.append(metrics | {"epoch": self.epoch, "step": self.step})
        self.timestamps.append(Timestamp(self.seconds, self.totals.tokens))


def for_json(metrics: Mapping[str, float]) -> LogEntry:
    """Replaces NaN and infinity, which JSON cannot represent, with None."""
    return {name: float(value) if math.isfinite(value) else None for name, value in metrics.items()}


def _aggregate(steps: list[LogEntry]) -> LogEntry:
    """Combines steps into one entry.

    As in transformers' Trainer, the loss and metrics are averaged, and the gradient norm and learning rate
    are the latest step's.
    """
    applied = [step for step in steps if step["grad_norm"] is not None]
    names = dict.fromkeys(name for step in steps for name in step)
    entry = {name: _mean(step.get(name) for step in applied) for name in names}
    entry["grad_norm"] = applied[-1]["grad_norm"] if applied else None
    entry["learning_rate"] = steps[-1]["learning_rate"]
    if len(applied) < len(steps):
        entry["skipped_steps"] = len(steps) - len(applied)
    return entry


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
