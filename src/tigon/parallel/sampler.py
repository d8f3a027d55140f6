"""Gives each rank its part of every step. All ranks plan the whole step, and each loads only its own."""

import zlib
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

import torch

from tigon.data.batching.loader import STEPS_AHEAD, LoadedStep, PrefetchLoader
from tigon.data.batching.order import PlannedStep
from tigon.data.batching.reading import require_same_rows
from tigon.data.batching.shared_prefixes import Cost, deal_together, micro_batches_of
from tigon.data.batching.windows import BatchItem
from tigon.data.mixture import EncodedRow
from tigon.errors import TigonError
from tigon.ops.library import kernels
from tigon.runtime.host_group import HostGroup


@dataclass(frozen=True)
class _DistributedSampler:
    """Wraps a loader so that it loads only the part of each step that belongs to `dp_rank`.

    Ranks with the same data-parallel rank get the same rows. Every step lists the bad rows of all ranks.
    """

    loader: PrefetchLoader
    host_group: HostGroup
    dp_rank: int
    dp_size: int

    def load(self, steps: Iterable[PlannedStep]) -> Generator[LoadedStep, None, None]:
        """Yields this rank's micro-batches of each step. All ranks must advance it together."""
        known: dict[int, tuple[int, int]] = {}  # For each step, its plan's checksum and count of faults.
        upcoming, queued = iter(steps), deque[PlannedStep | TigonError | None]()

        def plan_next() -> None:
            """Planning may exchange rows between the ranks, so it cannot be left to the loader's threads."""
            try:
                queued.append(next(upcoming, None))
            except TigonError as error:  # It is raised in its turn, after the steps before it have trained.
                queued.append(error)

        def own_steps() -> Iterator[PlannedStep]:
            while step := queued.popleft():
                if isinstance(step, TigonError):
                    raise step
                items = [item for batch in step.micro_batches for item in batch]
                examples = (example for item in items for entry in item for example in entry.item)
                plan = repr([step.position, [zlib.crc32(example.ids.tobytes()) for example in examples]])
                known[step.number] = zlib.crc32(plan.encode()), len(step.faults)
                yield replace(step, micro_batches=self._own_micro_batches(items, len(step.micro_batches[0])))

        for _ in range(STEPS_AHEAD + 1):
            plan_next()
        with closing(self.loader.load(own_steps())) as loaded:
            while step := self._next_step(loaded, known):
                yield step
                plan_next()

    def _own_micro_batches(self, items: Sequence[BatchItem], size: int) -> list[list[BatchItem]]:
        raise NotImplementedError

    def _next_step(
        self, loaded: Iterator[LoadedStep], known: dict[int, tuple[int, int]]
    ) -> LoadedStep | None:
        own: LoadedStep | None = None

        def fetch() -> tuple[int | None, Sequence[EncodedRow]]:
            nonlocal own
            if (own := next(loaded, None)) is None:
                return None, ()
            checksum, planned_faults = known[own[0].number]
            return checksum, own[0].faults[planned_faults:]

        checksums, found = zip(*self.host_group.run_on_all(fetch), strict=True)
        require_same_rows(checksums)
        if own is None:
            return None
        planned, batches = own
        faults = list(planned.faults[: known.pop(planned.number)[1]])
        # A file may fail for one rank and not for those that share its rows, so all go on without it.
        while bad := {fault.origin: fault for each in found for fault in each}:
            faults += bad.values()
            kept = [
                [[e for e in item if e.origin not in bad] for item in items]
                for items in planned.micro_batches
            ]
            planned = replace(planned, micro_batches=kept, faults=())
            ((planned, batches),) = self.loader.load([planned])
            found = tuple(self.host_group.gather(planned.faults))
        return replace(planned, faults=faults), batches


@dataclass(frozen=True)
class BalancedSampler(_DistributedSampler):
    """Divides a step's items among the ranks so that concurrent micro-batches have about the same `cost`."""

    cost: Cost
    groups_prefixes: bool = False  # Whether samples that begin alike stay in one micro-batch.

    def _own_micro_batches(self, items: Sequence[BatchItem], size: int) -> list[list[BatchItem]]:
        places = deal_together(items, self.cost, self.dp_size, size) if self.groups_prefixes else None
        if places is None:
            costs = torch.tensor([int(self.cost(item)) for item in items])
            places = kernels.balance_micro_batches(costs, self.dp_size, size).tolist()
        return micro_batches_of(items, places, self.dp_rank, self.dp_size)


class PromptSampler(_DistributedSampler):
    """Divides a step's prompts round-robin, so that every rank has its part of each mini-batch.

    It cannot balance them, because the length of a prompt's completions is not known beforehand.
    """

    def _own_micro_batches(self, items: Sequence[BatchItem], size: int) -> list[list[BatchItem]]:
        return [[item] for item in items[self.dp_rank :: self.dp_size]]
