"""What a profile has found. The fields are the keys of profile.json."""

import json
from dataclasses import asdict, dataclass, field

from tigon.models.trace_ranges import Part
from tigon.profile.roofline import Rates
from tigon.runtime.kernel_trace import KernelTime

VERSION = 1


@dataclass(frozen=True)
class PartTime:
    """One part's time in a mean step."""

    seconds: float = 0.0
    limit_seconds: float | None = None
    forward_seconds: float = 0.0
    repeated_seconds: float = 0.0  # This is the time of recomputed forward passes.


@dataclass(frozen=True)
class Memory:
    """The peak memory and what it holds, in bytes."""

    parts: dict[str, int]
    capacity: int
    activations: int  # This much of the peak grows with the micro-batch.

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Batches:
    """The mean size of one rank's batches."""

    micro_batches: float  # This counts a step's micro-batches.
    tokens: float  # This counts a micro-batch's real tokens.
    padding_share: float  # This is a share of all the tokens that the model was given.


@dataclass(frozen=True)
class Finding:
    """A cause of slowness, the evidence for it, and the change that would help."""

    cause: str
    title: str
    evidence: str
    change: str
    estimated_speedup: float


@dataclass(frozen=True)
class ComparedRun:
    """One side of a comparison. Its times leave out the wait for data."""

    description: str
    step_seconds: float
    parts: dict[Part, PartTime]
    peak_bytes: int
    loss: float


@dataclass(frozen=True)
class Comparison:
    """The same batches with Tigon's kernels on and off."""

    on: ComparedRun
    off: ComparedRun | None  # This is None if the stock model ran out of memory.


@dataclass(frozen=True)
class StepProfile:
    """The whole profile. Times are means over the ranks, and the memory is the fullest rank's."""

    subject: dict[str, str]
    steps: list[float]  # These are the seconds of each timed step.
    tokens_per_step: float  # This is the sum over all the ranks that were measured.
    parts: dict[Part, PartTime]
    rates: Rates
    memory: Memory
    batches: Batches
    expert_load: dict[int, list[int]]
    kernels: list[KernelTime]
    ranks: list[dict[Part, float]] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    comparison: Comparison | None = None
    notes: list[str] = field(default_factory=list)

    @property
    def step_seconds(self) -> float:
        return sum(part.seconds for part in self.parts.values())

    @property
    def limit_seconds(self) -> float | None:
        if self.parts[Part.LOSS].limit_seconds is None:
            return None
        return sum(part.limit_seconds or 0.0 for part in self.parts.values())

    def seconds(self, *parts: Part) -> float:
        return sum(self.parts[part].seconds for part in parts)

    def as_json(self) -> str:
        totals = {
            "version": VERSION,
            "step_seconds": self.step_seconds,
            "limit_seconds": self.limit_seconds,
            "tokens_per_second": self.tokens_per_step / self.step_seconds,
            "peak_bytes": self.memory.peak,
        }
        # JSON has no NaN, which a diverged model's loss may be.
        return json.dumps(json.loads(json.dumps(totals | asdict(self)), parse_constant=lambda _: None))
