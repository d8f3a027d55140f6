"""Times the implementations of one problem against each other."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from tigon.bench.device import kernel_path_of
from tigon.bench.failures import report_failure
from tigon.bench.operators.problem import Call, Problem
from tigon.bench.results import OperatorResult, spread
from tigon.bench.workloads import SEED
from tigon.runtime.timing import Timestamp, device_name, peak_memory_gib, reset_peak_memory

_L2_MULTIPLE = 8  # The inputs of one burst fill the L2 cache this many times.
_MIN_ROUNDS = 5
_MAX_ROUNDS = 30
_SECONDS_PER_PROBLEM = 1.0
_LONGEST_HEAD_START_SECONDS = 0.02  # A call that reads back has long "launches", and must not rest the card.
_JITTER_SECONDS = 1e-3  # Waking autograd's thread can take as long as a burst of small kernels.
_CLOCK_HZ = 2e9
# Under GEMMs the card lowers its clock to stay within its power limit, as it does in training. A shorter
# burst would land on either side of that change by chance.
_SUSTAINED_SECONDS = 0.1


def time_problem(problem: Problem, device: torch.device, peers: bool = False) -> list[OperatorResult]:
    """Returns the median time of each implementation. One that fails gets a result with an error."""
    gpu = device_name(device)
    implementations = [
        implementation for implementation in problem.implementations if peers or not implementation.peer
    ]
    timers = [
        _Timer(implementation.set_up, _copies(problem, device), device) for implementation in implementations
    ]

    # The card's clock follows its power draw, so the implementations take turns, in alternating order.
    for timer in timers:
        timer.time_burst()
        if problem.flops and device.type == "cuda":
            timer.sustain(_SUSTAINED_SECONDS)
    deadline = time.perf_counter() + _SECONDS_PER_PROBLEM
    for round_index in range(_MAX_ROUNDS):
        if round_index >= _MIN_ROUNDS and time.perf_counter() > deadline:
            break
        for timer in timers if round_index % 2 else reversed(timers):
            timer.time_burst()

    return [
        _summarise(
            timer,
            problem,
            OperatorResult(
                problem.operator,
                problem.shape,
                implementation.name,
                gpu,
                kernel_path=kernel_path_of(implementation.name, device),
            ),
        )
        for implementation, timer in zip(implementations, timers, strict=True)
    ]


class _Timer:
    """Runs one implementation in bursts, on enough copies of its inputs that none is found in the cache.

    A burst's calls run back to back between two events, so the events' own microseconds are shared out.
    """

    def __init__(self, set_up: Callable[[], Call], copies: int, device: torch.device) -> None:
        self.seconds_per_call: list[float] = []
        self.peak_memory_gib: float | None = None
        self.error: str | None = None
        self._device = device
        self._launch_seconds = 0.0
        self._calls: list[Call] = []
        self._passes = 1
        self._sustained = False
        # Inputs carved out of a huge block that the last implementation freed would keep it from reusing it.
        torch.cuda.empty_cache()
        torch.manual_seed(SEED)
        with self._dropping_out_on_failure():
            self._calls = [set_up() for _ in range(copies)]
            self._calls[0]()  # The first call compiles, tunes and plans.
            inputs_gib = reset_peak_memory(device)
            self._calls[0]()
            self.peak_memory_gib = peak_memory_gib(device, above=inputs_gib)

    def sustain(self, seconds: float) -> None:
        if not self.error:
            self._sustained = True
            self._passes = math.ceil(seconds / (self.seconds_per_call[-1] * len(self._calls)))

    def time_burst(self) -> None:
        if self.error:
            return
        with self._dropping_out_on_failure():
            self._let_host_run_ahead()
            launch_start = time.perf_counter()
            start = Timestamp(self._device)
            outputs: list[object] = []
            # Outputs are held, or each call would write into the block that the last one left in the cache.
            for _ in range(self._passes):
                outputs.clear()
                outputs.extend(call() for call in self._calls)
            end = Timestamp(self._device)
            self._launch_seconds = time.perf_counter() - launch_start
            self.seconds_per_call.append(start.seconds_until(end) / (len(outputs) * self._passes))

    def _let_host_run_ahead(self) -> None:
        """Keeps the GPU spinning while the calls are queued, so that Python's speed is not measured."""
        if self._device.type == "cuda" and not self._sustained:
            seconds = min(2 * self._launch_seconds + _JITTER_SECONDS, _LONGEST_HEAD_START_SECONDS)
            torch.cuda._sleep(int(seconds * _CLOCK_HZ))

    @contextmanager
    def _dropping_out_on_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Whatever broke one implementation must not cost the others.
            self.error = report_failure(error)
            self._calls = []


def _copies(problem: Problem, device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    cache_bytes: int = torch.cuda.get_device_properties(device).L2_cache_size
    return math.ceil(_L2_MULTIPLE * cache_bytes / problem.input_bytes)


def _summarise(timer: _Timer, problem: Problem, blank: OperatorResult) -> OperatorResult:
    if timer.error:
        return replace(blank, error=timer.error)
    seconds = timer.seconds_per_call[1:]  # The first burst allocates, and has no head start.
    median = statistics.median(seconds)
    return replace(
        blank,
        milliseconds=median * 1e3,
        spread=spread(seconds),
        teraflops_per_second=problem.flops / median / 1e12 if problem.flops else None,
        terabytes_per_second=problem.bytes_moved / median / 1e12 if problem.bytes_moved else None,
        peak_memory_gib=timer.peak_memory_gib,
    )
