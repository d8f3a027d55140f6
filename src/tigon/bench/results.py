"""What a benchmark reports. The field names are the keys of the JSON output."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

OURS = "tigon"
DOES_NOT_FIT = "does not fit in the GPU's memory"


@dataclass(frozen=True)
class KernelTime:
    name: str
    calls: int
    milliseconds: float


@dataclass(frozen=True)
class Profile:
    milliseconds: float  # From the start of a step's first kernel to the end of its last.
    busy_share: float
    launches: int
    kernels: list[KernelTime]  # Those that took longest in all.


@dataclass(frozen=True)
class Timed:
    seconds: list[float]  # of each step, the warm-up too
    loss: float  # of the first step, as is the gradient's norm
    grad_norm: float
    profile: Profile | None = None


@dataclass(frozen=True)
class WorkloadResult:
    """One system on one case. With an `error`, the measurements are None."""

    workload: str
    system: str
    gpu: str
    fresh_shapes: bool
    precision: str
    setting: str | None = None
    tokens_per_second: float | None = None  # The median over the timed steps.
    spread: float | None = None
    share_of_limit: float | None = None
    peak_memory_gib: float | None = None
    first_step_seconds: float | None = None
    loss: float | None = None  # Of the first step, as is the gradient's norm.
    grad_norm: float | None = None
    loss_agrees: bool | None = None  # With Tigon's; None for Tigon itself, or where it did not run.
    profile: Profile | None = None
    error: str | None = None
    host: str | None = None
    fp8: bool = False


@dataclass(frozen=True)
class RankResult:
    """One rank of a larger job, with no other present."""

    workload: str
    system: str
    gpu: str
    ranks: int
    layout: str
    precision: str
    setting: str
    tokens_per_second: float  # for each GPU
    spread: float
    step_seconds: float
    peak_memory_gib: float | None  # through a checkpoint's save
    loss: float
    gigabytes_sent: dict[str, float]  # in a step, by collective
    gigabytes_saved: float
    profile: Profile | None = None
    compute_only: bool = True


@dataclass(frozen=True)
class OperatorResult:
    """One implementation on one shape. With an `error`, the measurements are None."""

    operator: str
    shape: str
    system: str
    gpu: str
    milliseconds: float | None = None
    spread: float | None = None
    teraflops_per_second: float | None = None
    terabytes_per_second: float | None = None
    peak_memory_gib: float | None = None  # Above the inputs, so gradients count.
    error: str | None = None


def spread(values: Sequence[float]) -> float:
    """The largest minus the smallest, over the median."""
    return (max(values) - min(values)) / statistics.median(values)
