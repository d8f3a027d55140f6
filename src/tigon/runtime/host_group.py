"""The job's processes as hosts: small agreements that never wait for a GPU."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch.distributed as dist

from tigon.errors import SharedError, TigonError
from tigon.runtime import heartbeat

T = TypeVar("T")

# The watch ends a run that is stuck, and can tell that from one that waits for slow work.
COLLECTIVE_TIMEOUT = timedelta(days=7)


class HostGroup:
    """One process alone. In a larger team, all must make the same calls in the same order."""

    rank, size, node = 0, 1, 1

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        return [value]

    def aside(self) -> "HostGroup":
        """The same ranks, for another thread."""
        return self

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result. If one fails, all do."""
        return [work()]

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Only the first rank works, and all get its result or its failure."""
        return cast(T, self.each(work if self.is_rank0 else lambda: None)[0])

    @contextmanager
    def enter_on_rank0(self, enter: Callable[[], Any]) -> Iterator[Any]:
        """A context manager that only the first rank enters."""
        with ExitStack() as stack:
            yield self.run_on_rank0(lambda: stack.enter_context(enter()))


class DistributedHostGroup(HostGroup):
    def __init__(self, node: int) -> None:
        self.rank, self.size, self.node = dist.get_rank(), dist.get_world_size(), node
        self.meetings = 0
        # torch holds it until the job ends. Held any longer, its threads could ask for the GIL while Python
        # exits, which aborts the process.
        self._group = weakref.ref(dist.new_group(backend="gloo", timeout=COLLECTIVE_TIMEOUT))

    def gather(self, value: T) -> list[T]:
        self.meetings += 1
        values = [value] * self.size
        dist.all_gather_object(values, value, self._group())
        heartbeat.beat()
        return values

    def aside(self) -> HostGroup:
        return DistributedHostGroup(self.node)

    def each(self, work: Callable[[], T]) -> list[T]:
        result = failure = None
        try:
            result = work()
        except Exception as error:
            failure = error
        is_foreseen = isinstance(failure, TigonError | OSError)
        outcomes = self.gather((result, failure and (str(failure) if is_foreseen else repr(failure))))
        if failed := [rank for rank, (_, cause) in enumerate(outcomes) if cause]:
            place = "" if failed == [0] or len(failed) == self.size else f"On rank {failed[0]}: "
            raise SharedError(f"{place}{outcomes[failed[0]][1]}") from failure
        return [cast(T, result) for result, _ in outcomes]


SINGLE_PROCESS = HostGroup()
