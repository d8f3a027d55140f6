"""The training loop. It always has the next step queued before it waits for a step's numbers."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch

from tigon.data.loader import LoadedStep
from tigon.train.history import StepRecord
from tigon.train.schedule import Schedule
from tigon.train.step import StepResult, TrainingStep
from tigon.train.throughput import FlopCounter


def run_steps(step: TrainingStep, loaded: Iterable[LoadedStep], schedule: Schedule) -> Iterator[StepRecord]:
    """Trains, and yields every step's record in order, at most one step late."""
    count_flops = FlopCounter(step.model)
    in_flight: deque[_QueuedStep] = deque()
    for planned, batches in loaded:
        factor = schedule.factor(planned.number)
        result = step.run(batches, factor, settles=False)
        record = partial(
            StepRecord,
            planned.number,
            planned.epoch,
            schedule.learning_rate * factor,
            sum(batch.tokens for batch in batches),
            sum(map(count_flops, batches)),
        )
        in_flight.append(_QueuedStep(record, result))
        while in_flight and (len(in_flight) > 1 or in_flight[0].is_done()):
            yield in_flight.popleft().wait()
    step.settle()
    while in_flight:
        yield in_flight.popleft().wait()


class _QueuedStep:
    """A step whose loss and gradient norm are on their way to the host."""

    def __init__(self, record: Callable[[float, float], StepRecord], result: StepResult) -> None:
        self._record = record
        numbers = torch.stack([result.loss, result.grad_norm])
        self._numbers = torch.empty(numbers.shape, dtype=numbers.dtype, pin_memory=numbers.is_cuda)
        self._numbers.copy_(numbers, non_blocking=True)
        # `.item()` would wait for everything queued since; the event waits for this step alone.
        self._copied = torch.cuda.current_stream(numbers.device).record_event() if numbers.is_cuda else None

    def is_done(self) -> bool:
        return self._copied is None or bool(self._copied.query())

    def wait(self) -> StepRecord:
        if self._copied is not None:
            self._copied.synchronize()
        loss, grad_norm = self._numbers.tolist()
        return self._record(loss, grad_norm)
