"""The device mesh: a rank's coordinates in a layout, and its process groups."""

import math
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from tigon.parallel import transfers
from tigon.parallel.layout import Layout
from tigon.parallel.token_dispatch import AllToAllStage, DispatchStage
from tigon.parallel.token_gather import AllGatherStage
from tigon.runtime.host_group import COLLECTIVE_TIMEOUT, SINGLE_PROCESS, HostGroup

T = TypeVar("T")

# NCCL connects two ranks channel by channel, as messages need them. One of this size uses all its channels.
LINK_PROBE_BYTES = 2**23
_ALL_DIMENSIONS: tuple[str, ...] = ("pipeline", "data", "context", "tensor")


class Mesh:
    """This rank's place in `layout`, for a model with so many `experts`.

    Tokens reach the experts by all-gather if the mesh `gathers_tokens`, and otherwise by all-to-all.

    A group is None where it would hold only this rank. A single process is a mesh of size 1, which has no
    group at all and needs no torch.distributed. Making a group is a collective, so all ranks must ask for
    the same groups in the same order.
    """

    def __init__(
        self,
        layout: Layout,
        experts: int,
        device: torch.device,
        host_group: HostGroup = SINGLE_PROCESS,
        *,
        gathers_tokens: bool = False,
    ) -> None:
        self.layout, self.device, self.host_group = layout, device, host_group
        self.is_distributed = layout.ranks > 1
        self._rank = dist.get_rank() if self.is_distributed else 0
        world = dist.group.WORLD if self.is_distributed else None
        self._groups: dict[tuple[str, ...], ProcessGroup | None] = {}
        self.groups: list[ProcessGroup] = []  # All that this rank belongs to.
        self.gathers_tokens = gathers_tokens
        self._grad_reduce_groups = {_ALL_DIMENSIONS: world and self._warm_up(world)}
        self._indices: dict[tuple[str, ...], int] = {}
        stage, within_node = {"pipeline": layout.pipeline}, layout.experts_within_node
        # The same ranks form three grids: one for the data, one for dense weights and one for expert weights.
        # Later dimensions vary faster, and so are the first to stay within a node.
        self._grids = [
            stage | {"data": layout.data, "context": layout.context, "tensor": layout.tensor},
            stage | {"replica": layout.replicas, "shard": layout.shard, "tensor": layout.tensor},
            stage
            | {"expert replica": layout.expert_replicas, "expert shard": layout.expert_shard}
            | {"expert node": layout.expert // within_node, "expert rank": within_node},
        ]
        self.context, self.tensor = self.group("context"), self.group("tensor")
        self.sequence = self.group("context", "tensor")  # The ranks that split a micro-batch's rows.
        self.pipeline = self.group("pipeline")
        if self.pipeline:
            self._connect_neighbours(self.pipeline)
        # The first stage of the token dispatch, which crosses nodes if the experts span several.
        self.dispatch: DispatchStage | None = None
        per_rank = experts // layout.expert
        levels = (("expert rank", per_rank), ("expert node", per_rank * within_node)) if experts else ()
        for dimension, reached in levels:
            if (group := self.group(dimension)) and gathers_tokens:
                self.dispatch = AllGatherStage(group, reached)
            elif group:
                self.dispatch = AllToAllStage(group, reached, experts, self.dispatch, device)

    def index(self, *dimensions: str) -> int:
        """This rank's index in the group that spans these dimensions."""
        if dimensions not in self._indices:
            ranks = [rank for members in self._partition(dimensions) for rank in enumerate(members)]
            self._indices[dimensions] = next(index for index, rank in ranks if rank == self._rank)
        return self._indices[dimensions]

    def group(self, *dimensions: str) -> ProcessGroup | None:
        """The group that spans these dimensions. Its own communicator lets it overlap the other groups."""
        if dimensions not in self._groups:
            all_to_all = dimensions[0] in ("context", "tensor", "expert rank", "expert node")
            self._groups[dimensions] = self._new_group(self._partition(dimensions), all_to_all=all_to_all)
        return self._groups[dimensions]

    def grad_reduce_group(self, *dimensions: str) -> ProcessGroup | None:
        """A group for all-reducing gradients. Equal groups share a communicator, since each takes memory."""
        groups = self._grad_reduce_groups
        if dimensions not in groups:
            partition = self._partition(dimensions)
            equal = (group for known, group in groups.items() if self._partition(known) == partition)
            groups[dimensions] = next(equal, None) or self._new_group(partition)
        return groups[dimensions]

    def new_tied_embedding_group(self) -> ProcessGroup | None:
        """The first and the last rank of this rank's pipeline, or None if this rank is neither."""
        return self._new_group([[ranks[0], ranks[-1]] for ranks in self._partition(("pipeline",))])

    def gather_over_context(self, value: T) -> list[T]:
        """Gathers a Python object from every rank of the context-parallel group."""
        values = [value] * self.layout.context
        if self.context:
            dist.all_gather_object(values, value, self.context)
        return values

    def _partition(self, dimensions: tuple[str, ...]) -> list[list[int]]:
        """The ranks of every group that spans these dimensions."""
        sizes = next(grid for grid in self._grids if grid.keys() >= set(dimensions))
        ranks = torch.arange(self.layout.ranks, device="cpu").view(*sizes.values())
        inner = [list(sizes).index(name) for name in dimensions]
        ranks = ranks.movedim(inner, list(range(-len(inner), 0)))
        return ranks.reshape(-1, math.prod(sizes[name] for name in dimensions)).tolist()

    def _new_group(self, partition: list[list[int]], *, all_to_all: bool = False) -> ProcessGroup | None:
        if len(partition[0]) == 1:
            return None
        group: ProcessGroup | None = dist.new_subgroups_by_enumeration(partition, COLLECTIVE_TIMEOUT)[0]
        return group and self._warm_up(group, all_to_all=all_to_all)

    def _warm_up(self, group: ProcessGroup, *, all_to_all: bool = False) -> ProcessGroup:
        """NCCL allocates at a collective's first use, which must come before the free memory is measured."""
        self.groups.append(group)
        if self.device.type == "cuda":
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)
            if all_to_all:
                each = [1] * group.size()
                transfers.all_to_all(group, each, each, self._probe(group.size())).wait()
        return group

    def _connect_neighbours(self, group: ProcessGroup) -> None:
        """Sends a message each way over the pipeline's links. Connecting blocks, so they go in one order."""
        if self.device.type != "cuda":
            return
        ranks, own = group.size(), group.rank()
        for first in range(ranks if self.layout.virtual > 1 else ranks - 1):
            link = first, (first + 1) % ranks
            for source, destination in (link, link[::-1]):
                if own == source:
                    transfers.send(group, destination, self._probe(1)).wait()
                elif own == destination:
                    transfers.receive(group, source, self._probe(1)).wait()

    def _probe(self, messages: int) -> torch.Tensor:
        return torch.zeros(messages, LINK_PROBE_BYTES, dtype=torch.uint8, device=self.device)
