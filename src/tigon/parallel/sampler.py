"""Gives each rank its part of every step. All ranks plan the whole step, and each decodes only its own."""

import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import torch

from tigon.data.batching.loader import LoadedStep, Loader
from tigon.data.batching.order import PlannedStep
from tigon.data.batching.windows import Unit
from tigon.data.corpus import Reading
from tigon.errors import SharedError
from tigon.ops.library import kernels
from tigon.runtime.host_group import HostGroup


@dataclass(frozen=True)
class _Dealing:
    """A loader whose steps list the bad rows of all ranks. Ranks with one `place` get the same rows."""

    loader: Loader
    host_group: HostGroup
    place: int
    places: int

    def load(self, steps: Iterable[PlannedStep]) -> Generator[LoadedStep, None, None]:
        known: dict[int, tuple[int, int]] = {}  # For each step, its plan's checksum and count of faults.

        def dealt() -> Iterator[PlannedStep]:
            for step in steps:
                units = [unit for batch in step.micro_batches for unit in batch]
                plan = repr([step.position, [entry.tokens for unit in units for entry in unit]])
                known[step.number] = zlib.crc32(plan.encode()), len(step.faults)
                yield replace(step, micro_batches=self._own(units, len(step.micro_batches[0])))

        with closing(self.loader.load(dealt())) as loaded:
            while step := self._next(loaded, known):
                yield step

    def _own(self, units: Sequence[Unit], size: int) -> list[list[Unit]]:
        raise NotImplementedError

    def _next(self, loaded: Iterator[LoadedStep], known: dict[int, tuple[int, int]]) -> LoadedStep | None:
        own: LoadedStep | None = None

        def fetch() -> tuple[int | None, Sequence[Reading]]:
            nonlocal own
            if (own := next(loaded, None)) is None:
                return None, ()
            checksum, planned_faults = known[own[0].number]
            return checksum, own[0].faults[planned_faults:]

        checksums, found = zip(*self.host_group.each(fetch), strict=True)
        if others := [rank for rank, checksum in enumerate(checksums) if checksum != checksums[0]]:
            raise SharedError(
                f"Rank {others[0]} has read other rows than rank 0. Every node needs the same data and media."
            )
        if own is None:
            return None
        planned, batches = own
        faults = list(planned.faults[: known.pop(planned.number)[1]])
        # A file may fail for one rank and not for those that share its rows, so all go on without it.
        while bad := {fault.origin: fault for each in found for fault in each}:
            faults += bad.values()
            kept = [
                [[e for e in unit if e.origin not in bad] for unit in units]
                for units in planned.micro_batches
            ]
            planned = replace(planned, micro_batches=kept, faults=())
            ((planned, batches),) = self.loader.load([planned])
            found = tuple(self.host_group.gather(planned.faults))
        return replace(planned, faults=faults), batches


@dataclass(frozen=True)
class BalancedSampler(_Dealing):
    """Evens out the micro-batches' cost."""

    cost: Callable[[Unit], float]

    def _own(self, units: Sequence[Unit], size: int) -> list[list[Unit]]:
        costs = torch.tensor([int(self.cost(unit)) for unit in units])
        batches: dict[int, list[Unit]] = {}
        for unit, turn in zip(units, kernels.deal_units(costs, self.places, size).tolist(), strict=True):
            if turn % self.places == self.place:
                batches.setdefault(turn, []).append(unit)
        return [batches[turn] for turn in sorted(batches)]


class PromptSampler(_Dealing):
    """In turn, so that every rank has its part of each mini-batch. What a prompt will cost is not known."""

    def _own(self, units: Sequence[Unit], size: int) -> list[list[Unit]]:
        return [[unit] for unit in units[self.place :: self.places]]
