"""Summarises the kernels of one step with torch's profiler."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch.profiler import ProfilerActivity, profile

from tigon.runtime.timing import synchronize

_KERNELS_SHOWN = 30
_NAME_LENGTH = 120


@dataclass(frozen=True)
class KernelTime:
    """All the calls of one kernel in a step."""

    name: str
    calls: int
    milliseconds: float


@dataclass(frozen=True)
class KernelProfile:
    """A summary of the kernels that one step launched."""

    milliseconds: float  # This runs from the start of the first kernel to the end of the last.
    busy_share: float
    launches: int
    kernels: list[KernelTime]  # These are the kernels with the most time in all, longest first.


class Span(NamedTuple):
    """One run of a kernel, in microseconds."""

    start_us: float
    end_us: float
    name: str


def profile_call(call: Callable[[], object], device: torch.device) -> KernelProfile | None:
    """Runs `call` under the profiler, and summarises its kernels."""
    with ExitStack() as stack:
        profiler = start_profile(stack, device)
        call()
    return read_profile(profiler, device)


def start_profile(until: ExitStack, device: torch.device) -> profile:
    """Starts a profiler that records the device's kernels until the stack closes."""
    synchronize(device)
    # Recording the host's operators as well would slow the launches, and so lower the busy share.
    activity = ProfilerActivity.CUDA if device.type == "cuda" else ProfilerActivity.CPU
    profiler: profile = until.enter_context(profile(activities=[activity], acc_events=True))
    until.callback(synchronize, device)
    return profiler


def read_profile(profiler: profile, device: torch.device) -> KernelProfile | None:
    """Summarises a finished profiler. Returns None if it saw no kernel, as where tracing is forbidden."""
    on_gpu = device.type == "cuda"
    spans = [
        Span(event.time_range.start, event.time_range.end, event.name)
        for event in profiler.events() or ()
        if event.device_type.name.lower() == device.type
        and not event.is_user_annotation
        and (on_gpu or event.cpu_parent is None)
    ]
    return summarise(spans) if spans else None


def summarise(spans: Sequence[Span]) -> KernelProfile:
    """Adds up the spans by kernel. Time in which kernels overlap counts once."""
    durations: dict[str, list[float]] = defaultdict(list)
    first_us = covered_until_us = min(spans).start_us
    busy_us = 0.0
    for start_us, end_us, name in sorted(spans):
        # A kernel may start early and wait for the one before it, which is then given the time they share.
        durations[name].append(max(0.0, end_us - max(start_us, covered_until_us)))
        busy_us += durations[name][-1]
        covered_until_us = max(covered_until_us, end_us)
    kernels = [KernelTime(_shorten(name), len(times), sum(times) / 1e3) for name, times in durations.items()]
    kernels.sort(key=lambda kernel: -kernel.milliseconds)
    total_us = covered_until_us - first_us
    return KernelProfile(total_us / 1e3, busy_us / total_us, len(spans), kernels[:_KERNELS_SHOWN])


def _shorten(name: str) -> str:
    """Drops namespaces, which would otherwise fill the line before a template's arguments begin."""
    return re.sub(r"^void |\(anonymous namespace\)::|\w+::", "", name)[:_NAME_LENGTH]
