"""Clocks and memory counters of a device. The CPU has the same interface, for small runs and tests."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import TypeVar

import torch

T = TypeVar("T")
_GIB = 2**30


def device_name(device: torch.device) -> str:
    """Returns the GPU's name, or "cpu"."""
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def release_memory(device: torch.device) -> None:
    """Frees unused device memory. Patched models hold reference cycles, so this collects garbage first."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def time_calls(steps: Iterable[Callable[[], T]], device: torch.device) -> tuple[list[float], list[T]]:
    """Runs the steps in order, and returns the seconds and the result of each.

    As in training, the host runs ahead of the device, because nothing is read back between steps.
    """
    timestamps, results = [Timestamp(device)], []
    for step in steps:
        results.append(step())
        timestamps.append(Timestamp(device))
    return [start.seconds_until(end) for start, end in pairwise(timestamps)], results


class Timestamp:
    """A point in the device's queue of work. Taking one does not stall the host."""

    def __init__(self, device: torch.device) -> None:
        self._host_seconds = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record()

    def seconds_until(self, later: Timestamp) -> float:
        """Returns the time between the two points. This waits for the device to reach `later`."""
        if self._event is None or later._event is None:
            return later._host_seconds - self._host_seconds
        later._event.synchronize()
        return float(self._event.elapsed_time(later._event)) / 1e3


def reset_peak_memory(device: torch.device) -> float:
    """Starts a new peak, and returns the GiB that are allocated now."""
    if device.type != "cuda":
        return 0.0
    torch.cuda.init()  # Unlike most calls, the next one does not initialise CUDA by itself.
    torch.cuda.reset_peak_memory_stats(device)
    return torch.cuda.memory_allocated(device) / _GIB


def peak_memory_gib(device: torch.device, above: float = 0.0) -> float | None:
    """Returns the peak of allocated GiB less `above`, or None on the CPU."""
    return torch.cuda.max_memory_allocated(device) / _GIB - above if device.type == "cuda" else None
