"""Clocks and memory counters of the device under test. The CPU has the same interface, for small trials."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import TypeVar

import torch

from tigon.errors import TigonError

T = TypeVar("T")
_GIB = 2**30


def require_gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise TigonError(
            "`tigon bench` measures a CUDA GPU, and PyTorch sees none here. "
            "Run it on a machine with one, under a CUDA build of torch."
        )
    torch.cuda.init()  # The memory counters cannot be reset before.
    return torch.device("cuda", 0)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_memory(device: torch.device) -> None:
    """Patched models hold reference cycles, so their tensors outlive them until a collection."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def time_in_turn(steps: Iterable[Callable[[], T]], device: torch.device) -> tuple[list[float], list[T]]:
    """As in training, the host runs ahead of the device: nothing is read back between steps."""
    moments, outcomes = [Moment(device)], []
    for step in steps:
        outcomes.append(step())
        moments.append(Moment(device))
    return [start.seconds_until(end) for start, end in pairwise(moments)], outcomes


class Moment:
    """The point that the device's queue of work has reached. Taking one does not stall the host."""

    def __init__(self, device: torch.device) -> None:
        self._host_seconds = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def seconds_until(self, later: Moment) -> float:
        if self._event is None or later._event is None:
            return later._host_seconds - self._host_seconds
        later._event.synchronize()
        return float(self._event.elapsed_time(later._event)) / 1e3


def reset_peak_memory(device: torch.device) -> float:
    """Returns the GiB that are allocated now, where the new peak starts."""
    if device.type != "cuda":
        return 0.0
    torch.cuda.init()  # Unlike most calls, the next does not start CUDA.
    torch.cuda.reset_peak_memory_stats(device)
    return torch.cuda.memory_allocated(device) / _GIB


def peak_memory_gib(device: torch.device, above: float = 0.0) -> float | None:
    return torch.cuda.max_memory_allocated(device) / _GIB - above if device.type == "cuda" else None
