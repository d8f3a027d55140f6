"""Shows a run's progress as a live bar on a terminal, and as plain lines anywhere else."""

import resource
import sys
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Self

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn
from rich.table import Column

from tigon.metrics.flops import peak_flops
from tigon.metrics.history import History, StepRecord

_SPEED_WINDOW_STEPS = 20
_LONGEST_SILENCE_SECONDS = 30.0
_SHOWN_METRICS = {"reward": "reward", "rewards/accuracies": "accuracy", "rewards/margins": "margin"}


def say(console: Console, message: str) -> None:
    """Prints a message, and ignores a full disk or a closed pipe, neither of which may end a run."""
    with suppress(OSError, SystemExit):
        console.print(message)


class ThroughputMeter:
    """Measures rates over the last few steps, so that the slow first step soon drops out."""

    def __init__(self, clock: Callable[[], float] = time.perf_counter) -> None:
        self._clock = clock
        self._window_start = clock()
        self._window: deque[tuple[float, StepRecord]] = deque()

    def add(self, record: StepRecord) -> None:
        if len(self._window) == _SPEED_WINDOW_STEPS:
            self._window_start, _ = self._window.popleft()
        self._window.append((self._clock(), record))

    def per_second(self, amount: Callable[[StepRecord], float]) -> float:
        """Returns the recent rate of a quantity, which `amount` reads from each step."""
        seconds = self._window[-1][0] - self._window_start
        return sum(amount(record) for _, record in self._window) / seconds


class ProgressDisplay:
    """Shows each step's loss, throughput, MFU, peak memory and remaining time."""

    def __init__(self, console: Console, history: History, device: torch.device, ranks: int = 1) -> None:
        self._console = console
        self._history = history
        self._device = device
        self._peak_flops = ranks * (peak_flops(device) or 0.0)
        self._speed = ThroughputMeter()
        self._next_line_at = 0.0
        self._bar = Progress(
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=console,
            expand=True,
            # Drawing takes the GIL from the thread that launches kernels.
            refresh_per_second=2,
        )
        self._task = self._bar.add_task("first step", total=history.total_steps, completed=history.step)

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_interactive:
            with suppress(OSError):  # The terminal may be gone.
                self._bar.stop()

    def show(self, record: StepRecord) -> None:
        self._speed.add(record)
        if record.skipped:
            say(
                self._console,
                f"step {record.number} skipped: its gradient norm is {record.grad_norm}, "
                "so the weights were left as they were",
            )
        if self._console.is_interactive:
            self._bar.update(self._task, completed=record.number, description=self._status(record))
        elif self._history.logs(record.number) or time.monotonic() >= self._next_line_at:
            say(self._console, f"step {self._status(record)}")
            self._next_line_at = time.monotonic() + _LONGEST_SILENCE_SECONDS

    def _status(self, record: StepRecord) -> str:
        total = self._history.total_steps
        parts = [
            f"{record.number}/{total}",
            f"loss {record.loss:.4f}" if record.tokens else "no usable row",
            *(
                f"{label} {record.metrics[name]:.3f}"
                for name, label in _SHOWN_METRICS.items()
                if name in record.metrics
            ),
            f"{self._speed.per_second(lambda step: step.tokens):,.0f} tokens/s",
        ]
        if self._peak_flops:
            parts.append(f"{self._speed.per_second(lambda step: step.flops) / self._peak_flops:.0%} of peak")
        left = timedelta(seconds=round((total - record.number) / self._speed.per_second(lambda _: 1)))
        return "  ".join([*parts, f"{_peak_memory(self._device) / 2**30:.1f} GiB", f"{left} left"])


def _peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
