"""What `tigon bench` was asked for, beside the names of the workloads."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from tigon.bench.results import OURS


@dataclass(frozen=True)
class Options:
    """The command's options, each under the name of its flag. `tigon bench --help` describes them."""

    peers: bool = False
    system: Sequence[str] | None = None
    steps: int | None = None
    profile: bool = False
    fp8: bool = False
    fresh_shapes: bool = False
    both_shapes: bool = False
    master_weights: bool = False
    precompile: bool = False
    in_trainer: bool = False
    zero3: bool = False
    short: bool = False
    held_sms: int | None = None
    ranks: int | None = None
    expert_load: int | None = None
    config: Path | None = None
    setting: Sequence[str] | None = None
    samples: int | None = None
    text: Path | None = None
    held_out: Path | None = None
    seed: Sequence[int] | None = None
    model: Path | None = None
    photo: Sequence[Path] | None = None
    overrides: Sequence[str] = ()  # These are KEY=VALUE arguments, which have no flag.

    def flags(self) -> list[str]:
        """Returns the flags that were given."""
        given = (field.name for field in fields(self) if getattr(self, field.name))
        return [f"--{name.replace('_', '-')}" for name in given if name != "overrides"]

    def systems_among(self, available: Sequence[str]) -> list[str]:
        """Returns those of a workload's systems that are to run."""
        if self.system:
            return [name for name in self.system if name in available]
        return list(available) if self.peers else [OURS]
