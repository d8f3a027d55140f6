"""What a profile has found. Its JSON is these fields."""

import json
from dataclasses import asdict, dataclass, field

from tigon.models.trace_ranges import Part
from tigon.profile.roofline import Rates
from tigon.runtime.kernel_trace import KernelTime

VERSION = 1


@dataclass(frozen=True)
class PartTime:
    """In a mean step."""

    seconds: float = 0.0
    limit_seconds: float | None = None
    forward_seconds: float = 0.0
    repeated_seconds: float = 0.0  # in forward passes that checkpointing runs again


@dataclass(frozen=True)
class Memory:
    parts: dict[str, int]  # Bytes at the peak.
    capacity: int
    activations: int  # That much of the peak grows with a micro-batch.

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Batches:
    """Means, for one rank."""

    micro_batches: float  # in a step
    tokens: float  # in a micro-batch
    padding_share: float  # of the rows that the model was given


@dataclass(frozen=True)
class Finding:
    cause: str
    title: str
    evidence: str
    change: str
    estimated_speedup: float


@dataclass(frozen=True)
class Side:
    """One side of a comparison, without the wait for data."""

    description: str
    step_seconds: float
    parts: dict[Part, PartTime]
    peak_bytes: int
    loss: float


@dataclass(frozen=True)
class Comparison:
    on: Side
    off: Side | None  # None if it ran out of memory.


@dataclass(frozen=True)
class Figures:
    """Times are means over the ranks, and the memory is the fullest rank's."""

    subject: dict[str, str]
    steps: list[float]  # the seconds of each timed step
    tokens_per_step: float  # over all ranks that were measured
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
