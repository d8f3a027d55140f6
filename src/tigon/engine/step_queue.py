"""Keeps the GPU busy: the next step is always launched before the host waits for a step's numbers."""

import gc
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import torch

from tigon.data.batching.loader import LoadedStep
from tigon.engine.step import StepResult
from tigon.metrics.history import StepRecord
from tigon.optim.schedule import Schedule


@contextmanager
def frozen_gc() -> Iterator[None]:
    """Hides the objects that exist already from Python's garbage collector.

    A full collection over all that the imports made takes 0.3 s, for which every other rank would wait.
    """
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class Step(Protocol):
    """What the queue drives: a `TrainingStep`, or a wrapper that first generates its batches."""

    def run(self, loaded: Sequence[Any], lr_factor: float, /, *, waits_for_update: bool) -> StepResult: ...
    def wait_for_update(self) -> None: ...


class StepQueue:
    """Runs steps, and hands each one's record to `report` in order, at most one step late."""

    def __init__(
        self,
        step: Step,
        schedule: Schedule,
        device: torch.device,
        report: Callable[[StepRecord], None],
    ) -> None:
        self._step, self._schedule, self._device, self._report = step, schedule, device, report
        self._in_flight: deque[_QueuedStep] = deque()

    def add(self, loaded: LoadedStep) -> None:
        """Launches a step, and reports the earlier ones."""
        planned, batches = loaded
        factor = self._schedule.factor(planned.number)
        result = self._step.run(batches, factor, waits_for_update=False)
        record = partial(
            StepRecord,
            planned.number,
            planned.epoch,
            self._schedule.learning_rate * factor,
            result.work.tokens,
            result.work.flops,
            samples=result.work.samples,
        )
        self._in_flight.append(_QueuedStep(record, result))
        while self._in_flight and (len(self._in_flight) > 1 or self._in_flight[0].is_done()):
            self._report(self._in_flight.popleft().wait())

    def finish(self) -> None:
        """Waits for and reports every step. Afterwards any thread or stream may read weights and state."""
        self._step.wait_for_update()
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        while self._in_flight:
            self._report(self._in_flight.popleft().wait())


class _QueuedStep:
    """A step whose loss, gradient norm and metrics are on their way to the host."""

    def __init__(self, record: Callable[..., StepRecord], result: StepResult) -> None:
        self._record, self._metrics = record, list(result.metrics)
        numbers = torch.stack([result.loss, result.grad_norm, *result.metrics.values()]).detach()
        self._numbers = torch.empty(numbers.shape, dtype=numbers.dtype, pin_memory=numbers.is_cuda)
        self._numbers.copy_(numbers, non_blocking=True)
        # `.item()` would wait for everything queued since; the event waits for this step alone.
        self._copied = torch.cuda.current_stream(numbers.device).record_event() if numbers.is_cuda else None

    def is_done(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def wait(self) -> StepRecord:
        if self._copied is not None:
            self._copied.synchronize()
        loss, grad_norm, *metrics = self._numbers.tolist()
        return self._record(loss, grad_norm, metrics=dict(zip(self._metrics, metrics, strict=True)))
