"""Starts a step's collectives and point-to-point messages, and keeps a log of them.

They all pass through here for two reasons. A CUDA graph must leave them out of its capture. And when a rank
runs out of memory, the logs tell each rank which transfers its peers are still waiting for.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from tigon.ops.capture import between_graphs, graph_alias
from tigon.runtime import heartbeat

Kind = Literal["all-gather", "reduce-scatter", "all-reduce", "all-to-all", "send", "receive"]


class Record(NamedTuple):
    """All that another rank needs to know to take part in a transfer."""

    kind: Kind
    group: str
    dtype: torch.dtype
    elements: int  # Those of the input, or in an all-to-all those of one row.
    peer: int | None = None  # A message's other end, as a rank of the group.
    sent: Sequence[int] = ()  # An all-to-all's rows for each rank.
    received: Sequence[int] = ()


class LogClosedError(RuntimeError):
    """A transfer was refused, because the ranks have given up the step that it belongs to."""


class TransferLog:
    """The transfers that this rank has started. Another thread may close it, and then no more can start."""

    def __init__(self) -> None:
        self.unfinished: set[Any] = set()  # torch's handles of those that nothing has waited for.
        self._records: list[Record] = []
        self._is_closed = False
        self._lock = threading.Lock()

    def append(self, record: Record) -> None:
        with self._lock:
            if self._is_closed:
                raise LogClosedError
            self._records.append(record)

    def close(self) -> list[Record]:
        with self._lock:
            self._is_closed = True
        return self._records


_log: TransferLog | None = None


@contextmanager
def logging_to(log: TransferLog) -> Iterator[None]:
    """Inside, every thread's transfers go into the log."""
    global _log
    _log = log
    try:
        yield
    finally:
        _log = None


def announce(kind: Kind, group: ProcessGroup, rows: Tensor) -> None:
    """Logs a collective that the caller is about to start by itself."""
    if _log:
        _log.append(Record(kind, group.group_name, rows.dtype, rows.numel()))


class _Launch:
    """The two host calls of a transfer. A graph's replay repeats them."""

    def __init__(self, record: Record, call: Callable[[], Any]) -> None:
        self._record, self._call = record, call

    @heartbeat.may_block
    def start(self) -> None:
        if _log:
            _log.append(self._record)
        self._work = self._call()
        if _log:
            _log.unfinished.add(self._work)

    @heartbeat.may_block
    def wait(self) -> None:
        self._work.wait()
        if _log:
            _log.unfinished.discard(self._work)
        del self._work


class Transfer:
    """A transfer that runs beside the current stream. It starts at construction, as `call(*tensors)`."""

    def __init__(self, record: Record, call: Callable[..., Any], *tensors: Tensor) -> None:
        self._tensors = tensors
        self._launch = _Launch(record, partial(call, *map(graph_alias, tensors)))
        between_graphs(self._launch.start)

    def wait(self) -> Tensor:
        """Returns the result, and lets go of the tensors so that they are freed after their last use."""
        between_graphs(self._launch.wait)
        result = self._tensors[0]
        del self._tensors, self._launch
        return result


def all_gather(group: ProcessGroup, rows: Tensor, out: Tensor | None = None) -> Transfer:
    """Concatenates all ranks' rows, in the order of the ranks."""
    out = rows.new_empty(len(rows) * group.size(), *rows.shape[1:]) if out is None else out
    call = partial(dist.all_gather_into_tensor, group=group, async_op=True)
    return Transfer(Record("all-gather", group.group_name, rows.dtype, rows.numel()), call, out, rows)


def reduce_scatter(group: ProcessGroup, rows: Tensor, out: Tensor | None = None) -> Transfer:
    """Sums over the ranks, and gives each an equal run of the rows."""
    out = rows.new_empty(len(rows) // group.size(), *rows.shape[1:]) if out is None else out
    call = partial(dist.reduce_scatter_tensor, group=group, async_op=True)
    return Transfer(Record("reduce-scatter", group.group_name, rows.dtype, rows.numel()), call, out, rows)


def all_reduce(group: ProcessGroup, values: Tensor) -> Transfer:
    """Sums over the ranks, in place."""
    call = partial(dist.all_reduce, group=group, async_op=True)
    return Transfer(Record("all-reduce", group.group_name, values.dtype, values.numel()), call, values)


def all_to_all(
    group: ProcessGroup, sent: Sequence[int], received: Sequence[int], rows: Tensor, out: Tensor | None = None
) -> Transfer:
    """Sends the next `sent[r]` rows to each rank r, and receives `received[r]` rows from it."""

    def call(out: Tensor, rows: Tensor) -> Any:
        return dist.all_to_all_single(out, rows, list(received), list(sent), group, async_op=True)

    out = rows.new_empty(sum(received), *rows.shape[1:]) if out is None else out
    record = Record("all-to-all", group.group_name, rows.dtype, rows.shape[1:].numel(), None, sent, received)
    return Transfer(record, call, out, rows)


def send(group: ProcessGroup, peer: int, message: Tensor) -> Transfer:
    """Sends to one rank of the group. Under NCCL, each pair of ranks has a stream of its own."""
    call = partial(dist.isend, group=group, group_dst=peer)
    return Transfer(Record("send", group.group_name, message.dtype, message.numel(), peer), call, message)


def receive(group: ProcessGroup, peer: int, out: Tensor) -> Transfer:
    """Receives from one rank of the group."""
    call = partial(dist.irecv, group=group, group_src=peer)
    return Transfer(Record("receive", group.group_name, out.dtype, out.numel(), peer), call, out)
