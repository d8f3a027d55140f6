"""Exchanges Python objects and host memory between the job's processes. It never waits for a GPU."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch.distributed as dist
from torch import Tensor

from tigon.errors import SharedError, TigonError
from tigon.runtime import heartbeat

T = TypeVar("T")

# Collectives hardly time out, because the watchdog can tell a stuck run from one that waits for slow work.
COLLECTIVE_TIMEOUT = timedelta(days=7)


class HostGroup:
    """The group of a single process. In a larger group, all ranks must make the same calls in order."""

    rank, size, node = 0, 1, 1  # `node` is the number of ranks in each node.

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks."""
        return [value]

    def send(self, data: Tensor, rank: int) -> None:
        """Sends a contiguous CPU tensor to another rank. One thread may send while another receives."""
        raise ValueError(f"There is no rank {rank}.")

    def receive(self, buffers: Mapping[int, Tensor]) -> None:
        """Fills a contiguous CPU tensor from each of some other ranks, with the next that it sends here."""
        if buffers:
            raise ValueError(f"There is no rank {min(buffers)}.")

    def for_another_thread(self) -> "HostGroup":
        """Returns a new group of the same ranks, whose calls another thread may make at any time."""
        return self

    def run_on_all(self, work: Callable[[], T]) -> list[T]:
        """Runs `work` on every rank, and returns all their results. If one fails, all raise."""
        return [work()]

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Runs `work` on rank 0 alone, and gives every rank its result or its failure."""
        return cast(T, self.run_on_all(work if self.is_rank0 else lambda: None)[0])

    @contextmanager
    def enter_on_rank0(self, enter: Callable[[], Any]) -> Iterator[Any]:
        """Enters a context manager on rank 0 alone, and yields its value on every rank."""
        with ExitStack() as stack:
            yield self.run_on_rank0(lambda: stack.enter_context(enter()))


class DistributedHostGroup(HostGroup):
    """All ranks of the job, over a gloo process group of their own."""

    def __init__(self, node: int) -> None:
        self.rank, self.size, self.node = dist.get_rank(), dist.get_world_size(), node
        self.gathers = 0  # The watchdog compares these counts, to find the rank that is behind.
        # torch holds the group until the job ends. If it lived longer, its threads could ask for the GIL
        # while Python exits, which aborts the process.
        self._group = weakref.ref(dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT))

    def gather(self, value: T) -> list[T]:
        self.gathers += 1
        values = [value] * self.size
        dist.all_gather_object(values, value, self._group())
        heartbeat.beat()
        return values

    def send(self, data: Tensor, rank: int) -> None:
        dist.send(data, rank, self._group())

    @heartbeat.may_block
    def receive(self, buffers: Mapping[int, Tensor]) -> None:
        for request in [dist.irecv(buffer, rank, self._group()) for rank, buffer in buffers.items()]:
            assert request
            request.wait()

    def for_another_thread(self) -> HostGroup:
        return DistributedHostGroup(self.node)

    def run_on_all(self, work: Callable[[], T]) -> list[T]:
        result = failure = None
        try:
            result = work()
        except Exception as error:
            failure = error
        is_expected = isinstance(failure, TigonError | OSError)
        outcomes = self.gather((result, failure and (str(failure) if is_expected else repr(failure))))
        if failed := [rank for rank, (_, cause) in enumerate(outcomes) if cause]:
            place = "" if failed == [0] or len(failed) == self.size else f"On rank {failed[0]}: "
            raise SharedError(f"{place}{outcomes[failed[0]][1]}") from failure
        return [cast(T, result) for result, _ in outcomes]


SINGLE_PROCESS = HostGroup()
