"""Brings all ranks out of a step in which one has run out of memory, so that they can try it again.

The other ranks are by then waiting in collectives that the failed rank will never reach, and NCCL cannot take
a collective back. So the ranks finish them:

1. The failed rank sets a key in the job's store. A thread on each rank sees it, closes that rank's log of
   transfers, and publishes it. The rank's next transfer raises an error, which unwinds its step.
2. Each rank compares its log with its peers', and takes part with zeros in the transfers that it has missed.

The communicators are then in step again, and only the gradients are spoilt.
"""

import gc
import json
import threading
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from tigon.errors import is_out_of_memory
from tigon.parallel import transfers
from tigon.parallel.mesh import Mesh
from tigon.parallel.transfers import LogClosedError, Record, Transfer, TransferLog
from tigon.runtime import heartbeat

T = TypeVar("T")

_POLL_SECONDS = 0.5
_failed_attempts = 0  # All ranks count alike, which gives each failure keys of its own in the store.


class RankOutOfMemoryError(torch.OutOfMemoryError):
    """Every rank raises this when one has run out of memory. No transfer is then left unfinished."""

    def __init__(self, rank: int) -> None:
        super().__init__(f"Rank {rank} ran out of memory")
        self.rank = rank


def run_together(work: Callable[[], T], mesh: Mesh) -> T:
    """Runs `work` on every rank. It returns on all of them, or raises `RankOutOfMemoryError` on all."""
    global _failed_attempts
    if not mesh.is_distributed:
        return work()
    attempt, results, failure = _Attempt(f"tigon/out-of-memory/{_failed_attempts}"), [], None
    watcher = threading.Thread(target=attempt.watch, name="tigon-out-of-memory", daemon=True)
    watcher.start()
    try:
        try:
            with transfers.logging_to(attempt.log):
                results.append(work())
        except (RuntimeError, MemoryError) as error:
            if not (isinstance(error, LogClosedError) or is_out_of_memory(error)):
                raise
            failure = error if is_out_of_memory(error) else None
            traceback.clear_frames(error.__traceback__)  # They hold the step's activations.
        if not results:
            gc.collect()
            attempt.catch_up(mesh)
        # This waits for the other hosts and not for a GPU, which still has the end of the step to run.
        have_failed = mesh.host_group.gather(failure is not None)
    finally:
        attempt.has_ended.set()
        watcher.join()
    if any(have_failed):
        _failed_attempts += 1
        raise RankOutOfMemoryError(have_failed.index(True)) from failure
    return results[0]


class _Attempt:
    """One run of a step. A rank that fails sets `key` in the store."""

    def __init__(self, key: str) -> None:
        self.log, self.has_ended = TransferLog(), threading.Event()
        world: Any = dist.group.WORLD
        self._key, self._store, self._rank = key, world.get_group_store(), world.rank()

    def watch(self) -> None:
        """Publishes the log once any rank has failed. The main thread may be blocked, and unable to."""
        try:
            while not self.has_ended.wait(_POLL_SECONDS):
                if self._store.check([self._key]):
                    return self._publish()
        except dist.DistError:  # The store's owner has died, which the watchdog reports.
            return None

    @heartbeat.may_block
    def catch_up(self, mesh: Mesh) -> None:
        """Starts the transfers that a peer has started and this rank has not, and waits for all."""
        self._publish()
        self._store.set(self._key, "")
        groups = {str(group.group_name): group for group in mesh.groups}
        peers = sorted({rank for group in groups.values() for rank in dist.get_process_group_ranks(group)})
        logs = {rank: self._log_of(rank) for rank in peers}
        # Ranks that share a collective log their collectives in one order, which their streams also follow.
        missed = sorted(
            (each for group in groups.values() for each in _missed_in(group, logs)),
            key=lambda each: (each[1].peer is None, each[0]),
        )
        records = [record for _, record in missed]
        scratch = _Scratch(records, groups, mesh.device)
        for transfer in [scratch.start(record) for record in records]:
            transfer.wait()
        for work in self.log.unfinished:
            work.wait()
        if mesh.device.type == "cuda":
            torch.cuda.synchronize(mesh.device)

    def _publish(self) -> None:
        # Anyone who can reach the store can write to it, so it must not carry a pickle.
        records = [(kind, group, str(dtype), *sizes) for kind, group, dtype, *sizes in self.log.close()]
        self._store.set(f"{self._key}/{self._rank}", json.dumps(records))

    def _log_of(self, rank: int) -> list[Record]:
        return [
            Record(kind, group, getattr(torch, dtype.removeprefix("torch.")), *sizes)
            for kind, group, dtype, *sizes in json.loads(self._store.get(f"{self._key}/{rank}"))
        ]


def _missed_in(group: ProcessGroup, logs: Mapping[int, Sequence[Record]]) -> Iterator[tuple[int, Record]]:
    """Yields this rank's part in each transfer of the group that it has missed, with its place in a log."""
    own, ranks = group.rank(), range(group.size())
    # The group's collectives form one sequence, under None, and the messages with each peer form another.
    started: dict[int | None, dict[int, list[tuple[int, Record]]]] = defaultdict(lambda: defaultdict(list))
    for rank, global_rank in enumerate(dist.get_process_group_ranks(group)):
        collectives = 0
        for record in logs[global_rank]:
            collectives += record.peer is None
            if record.group == group.group_name and (rank == own or record.peer in (None, own)):
                sequence = record.peer if rank == own or record.peer is None else rank
                started[sequence][rank].append((collectives, record))
    for peer, by_rank in started.items():
        longest = max(by_rank.values(), key=len)
        for index, (place, record) in list(enumerate(longest))[len(by_rank[own]) :]:
            if peer is not None:
                yield place, record._replace(kind="receive" if record.kind == "send" else "send", peer=peer)
            elif record.kind == "all-to-all":
                theirs = {rank: each[index][1] for rank, each in by_rank.items() if index < len(each)}
                sent = [theirs[rank].received[own] if rank in theirs else 0 for rank in ranks]
                received = [theirs[rank].sent[own] if rank in theirs else 0 for rank in ranks]
                yield place, record._replace(sent=sent, received=received)
            else:
                yield place, record


class _Scratch:
    """One buffer of zeros for all these transfers to send, and one for them to receive into."""

    def __init__(
        self, records: Sequence[Record], groups: Mapping[str, ProcessGroup], device: torch.device
    ) -> None:
        self._groups = groups
        sizes = [[count * record.dtype.itemsize for count in self._elements(record)] for record in records]
        self._buffers = [
            torch.zeros(max(each), dtype=torch.uint8, device=device) for each in zip(*sizes, strict=True)
        ]

    def start(self, record: Record) -> Transfer:
        group = self._groups[record.group]
        zeros, out = (
            _first(buffer, count, record.dtype)
            for buffer, count in zip(self._buffers, self._elements(record), strict=True)
        )
        if record.peer is not None:
            if record.kind == "send":
                return transfers.send(group, record.peer, zeros)
            return transfers.receive(group, record.peer, out)
        if record.kind == "all-to-all":
            zeros, out = (each.view(-1, record.elements) for each in (zeros, out))
            return transfers.all_to_all(group, record.sent, record.received, zeros, out)
        if record.kind == "all-reduce":
            return transfers.all_reduce(group, out)
        collective = transfers.all_gather if record.kind == "all-gather" else transfers.reduce_scatter
        return collective(group, zeros, out)

    def _elements(self, record: Record) -> tuple[int, int]:
        """The sizes of the transfer's input and output."""
        count, ranks = record.elements, self._groups[record.group].size()
        return {
            "all-gather": (count, count * ranks),
            "reduce-scatter": (count, count // ranks),
            "all-reduce": (0, count),
            "all-to-all": (count * sum(record.sent), count * sum(record.received)),
            "send": (count, 0),
            "receive": (0, count),
        }[record.kind]


def _first(buffer: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    return buffer[: count * dtype.itemsize].view(dtype) if count else buffer.new_empty(0, dtype=dtype)
