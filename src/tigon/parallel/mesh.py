"""A rank's place in a layout, and its process groups. Every rank makes them all, in the same order."""

import math

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from tigon.parallel.layout import Layout
from tigon.parallel.token_dispatch import AllToAllStage
from tigon.runtime.host_group import COLLECTIVE_TIMEOUT, SINGLE_PROCESS, HostGroup

SMALLEST_GROUP = 2
_ALL: tuple[str, ...] = ("pipeline", "data", "context", "tensor")


class Mesh:
    """A group is None where it would hold only this rank."""

    def __init__(
        self, layout: Layout, experts: int, device: torch.device, host_group: HostGroup = SINGLE_PROCESS
    ) -> None:
        self.layout, self.device, self.host_group = layout, device, host_group
        self.is_distributed = layout.ranks >= SMALLEST_GROUP
        self._rank = dist.get_rank() if self.is_distributed else 0
        self._groups: dict[tuple[str, ...], ProcessGroup | None] = {}
        world = dist.group.WORLD if self.is_distributed else None
        self._twins = {_ALL: world and self._warmed(world)}
        self._indices: dict[tuple[str, ...], int] = {}
        stage, within_node = {"pipeline": layout.pipeline}, layout.experts_within_node
        # Ways to see the same ranks. Later dimensions vary faster, and so stay within a node first.
        self._views = [
            stage | {"data": layout.data, "context": layout.context, "tensor": layout.tensor},
            stage | {"replica": layout.replicas, "shard": layout.shard, "tensor": layout.tensor},
            stage
            | {"bank replica": layout.bank_replicas, "bank shard": layout.bank_shard}
            | {"expert node": layout.expert // within_node, "expert rank": within_node},
        ]
        self.context, self.tensor = self.group("context"), self.group("tensor")
        self.sharing, self.pipeline = self.group("context", "tensor"), self.group("pipeline")
        self.hop: AllToAllStage | None = None
        each = experts // layout.expert
        for name, reached in (("expert rank", each), ("expert node", each * within_node)) if experts else ():
            if group := self.group(name):
                self.hop = AllToAllStage(group, reached, experts, self.hop, device)

    def index(self, *dimensions: str) -> int:
        if dimensions not in self._indices:
            ranks = [rank for each in self._partition(dimensions) for rank in enumerate(each)]
            self._indices[dimensions] = next(index for index, rank in ranks if rank == self._rank)
        return self._indices[dimensions]

    def group(self, *dimensions: str) -> ProcessGroup | None:
        """With a communicator of its own, so that its collectives can overlap the others'."""
        if dimensions not in self._groups:
            trades = dimensions[0] in ("context", "expert rank", "expert node")
            self._groups[dimensions] = self._make(self._partition(dimensions), trades=trades)
        return self._groups[dimensions]

    def twins(self, *dimensions: str) -> ProcessGroup | None:
        """For the sums at a step's end. Equal ones share a communicator, since each takes GPU memory."""
        if dimensions not in self._twins:
            partition = self._partition(dimensions)
            equal = (group for known, group in self._twins.items() if self._partition(known) == partition)
            self._twins[dimensions] = next(equal, None) or self._make(partition)
        return self._twins[dimensions]

    def ends(self) -> ProcessGroup | None:
        """Of this rank's pipeline, if it is one of the two."""
        return self._make([[ranks[0], ranks[-1]] for ranks in self._partition(("pipeline",))])

    def _partition(self, dimensions: tuple[str, ...]) -> list[list[int]]:
        view = next(view for view in self._views if view.keys() >= set(dimensions))
        grid = torch.arange(self.layout.ranks, device="cpu").view(*view.values())
        inner = [list(view).index(name) for name in dimensions]
        grid = grid.movedim(inner, list(range(-len(inner), 0)))
        return grid.reshape(-1, math.prod(view[name] for name in dimensions)).tolist()

    def _make(self, partition: list[list[int]], *, trades: bool = False) -> ProcessGroup | None:
        if len(partition[0]) < SMALLEST_GROUP:
            return None
        group: ProcessGroup | None = dist.new_subgroups_by_enumeration(partition, COLLECTIVE_TIMEOUT)[0]
        return group and self._warmed(group, trades=trades)

    def _warmed(self, group: ProcessGroup, *, trades: bool = False) -> ProcessGroup:
        """NCCL takes its memory at first use, which must be before the rest is planned."""
        if self.device.type == "cuda":
            probe = torch.zeros(2, group.size(), device=self.device)
            dist.all_reduce(probe, group=group)
            if trades:
                dist.all_to_all_single(probe[0], probe[1], group=group)
        return group
