"""What a benchmark reports. The field names are the keys of the JSON output."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tigon.runtime.kernel_trace import KernelProfile

OURS, COMPILED, TRL = "tigon", "torch.compile", "trl"
UNSLOTH, LIGER_SONICMOE, LIGER_FLA = "unsloth", "liger+sonicmoe", "liger+fla"
DOES_NOT_FIT = "does not fit in the GPU's memory"

Metrics = dict[str, Any]


@dataclass(frozen=True)
class TimedSteps:
    """The time of every step of a run, warm-up included, and the first step's loss and gradient norm."""

    seconds: list[float]
    loss: float
    grad_norm: float
    profile: KernelProfile | None = None


@dataclass(frozen=True)
class WorkloadResult:
    """One system's training steps on one case. If there is an `error`, the metrics are None."""

    workload: str
    system: str
    gpu: str
    fresh_shapes: bool
    precision: str
    setting: str | None = None
    tokens_per_second: float | None = None  # This is the median over the timed steps.
    spread: float | None = None
    share_of_limit: float | None = None
    peak_memory_gib: float | None = None
    first_step_seconds: float | None = None
    loss: float | None = None  # The loss and the gradient norm are those of the first step.
    grad_norm: float | None = None
    loss_agrees: bool | None = None  # It is None for Tigon itself, and if either system did not run.
    profile: KernelProfile | None = None
    error: str | None = None
    host: str | None = None  # This names the outer trainer, if the steps ran inside one.
    fp8: bool = False
    kernel_path: str | None = None
    held_sms: int = 0


@dataclass(frozen=True)
class RankResult:
    """The training steps of one rank of a larger job, with no other rank present."""

    workload: str
    system: str
    gpu: str
    ranks: int
    layout: str
    precision: str
    setting: str
    tokens_per_second: float  # This is the rate of each GPU.
    spread: float
    step_seconds: float
    peak_memory_gib: float | None  # The peak includes saving a checkpoint.
    loss: float
    gigabytes_sent: dict[str, float]  # This is one step's traffic, by collective.
    gigabytes_saved: float
    profile: KernelProfile | None = None
    compute_only: bool = True
    kernel_path: str | None = None
    expert_load: int = 1  # This is a multiple of the mean over the ranks.
    held_sms: int = 0


@dataclass(frozen=True)
class OperatorResult:
    """One implementation of an operator on one shape. If there is an `error`, the metrics are None."""

    operator: str
    shape: str
    system: str
    gpu: str
    milliseconds: float | None = None
    spread: float | None = None
    teraflops_per_second: float | None = None
    terabytes_per_second: float | None = None
    peak_memory_gib: float | None = None  # This leaves out the inputs, and includes their gradients.
    error: str | None = None
    kernel_path: str | None = None


@dataclass(frozen=True)
class Measurement:
    """The result of any other workload. In JSON, its own `metrics` stand beside the other fields."""

    workload: str
    system: str
    gpu: str
    kernel_path: str | None
    metrics: Metrics
    profile: KernelProfile | None = None
    error: str | None = None


Result = WorkloadResult | RankResult | OperatorResult | Measurement


def is_failure(result: Result) -> bool:
    """Returns whether the result fails the command: Tigon raised an error, or a peer's loss differs."""
    if isinstance(result, RankResult):
        return False
    if isinstance(result, WorkloadResult) and result.loss_agrees is False:
        return True
    return result.system == OURS and result.error not in (None, DOES_NOT_FIT)


def spread(values: Sequence[float]) -> float:
    """Returns the range of the values divided by their median."""
    return (max(values) - min(values)) / statistics.median(values)
