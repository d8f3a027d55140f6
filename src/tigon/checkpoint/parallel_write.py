"""Saves tensors that ranks divide, such that every file has one writer and is written front to back.

Each file of a model goes to one of the ranks that hold a part of it. That rank assembles the tensors block by
block, from the pieces that the others send it over the host group, so no rank ever holds a whole tensor.

A rank sends from a second thread while it writes. All senders go through the blocks in the order of their
offsets in their writers' output. So the earliest block that is not done can always proceed, and the writers
advance side by side. A rank that fails keeps sending and receiving, since the others would wait for it.
"""

import errno
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from tigon.checkpoint import writer
from tigon.checkpoint.writer import HostBuffer, TensorEntry, TensorFiles, bytes_of, in_file_order, size_of
from tigon.parallel.shards import Region
from tigon.runtime.host_group import HostGroup
from tigon.runtime.storage import wait_for_files

_Holders = Mapping[int, Region]  # This maps ranks to their regions of one tensor.


class _Block(NamedTuple):
    offset: int  # This counts bytes over all of its writer's files.
    writer: int
    entry: TensorEntry
    region: Region
    holders: _Holders


def write_on_all_ranks(
    folder: Path,
    files: TensorFiles,
    host_group: HostGroup,
    own_files: TensorFiles | None = None,
    on_copied: Callable[[], None] = lambda: None,
) -> None:
    """Writes `files`, which all ranks list alike, and before them each rank's `own_files`.

    It returns once rank 0 sees every file. `on_copied` is called as soon as this rank's trained tensors may
    change again.
    """
    own_files = own_files or {}
    exchange = _Exchange(files, host_group)
    names, sizes = zip(*host_group.gather((list(own_files), size_of(own_files))), strict=True)
    host_group.run_on_rank0(partial(writer.require_space, folder, size_of(files) + sum(sizes)))
    # The tensors are free once the second of the two threads is done with them.
    calls: list[Callable[[], None]] = [on_copied, lambda: None]

    def release() -> None:
        calls.pop()()

    def send_and_write() -> None:
        stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None
        with thread_on_stream(stream, "tigon-send") as thread:
            sent = thread.submit(exchange.send, release)
            try:
                writer.write_files(folder, own_files | exchange.assigned, release)
            finally:
                exchange.discard_rest()
            sent.result()

    host_group.run_on_all(send_and_write)
    host_group.run_on_rank0(partial(wait_for_files, (folder / n for own in (files, *names) for n in own)))


def thread_on_stream(stream: torch.cuda.Stream | None, name: str) -> ThreadPoolExecutor:
    """Returns one thread that works on a CUDA stream, and so on that stream's GPU.

    A new thread starts on GPU 0. Leaving `torch.cuda.stream` would go back there, and create a context on it.
    """
    return ThreadPoolExecutor(1, name, partial(torch.cuda.set_stream, stream) if stream else None)


class _Exchange:
    """What this rank sends and receives. `assigned` holds the files that it writes, as whole tensors."""

    def __init__(self, files: TensorFiles, host_group: HostGroup) -> None:
        self._host_group, self._rank = host_group, host_group.rank
        self._outgoing: list[_Block] = []
        self._incoming: deque[_Block] = deque()
        self._assembled, self._received = HostBuffer(), HostBuffer()
        self.assigned: TensorFiles = {}
        holders, loads = _find_holders(files, host_group), [0] * host_group.size
        for file_name, entries in files.items():
            candidates = {rank for name in entries for rank in holders.get(name, ())} or range(len(loads))
            # Among equals, the files are spread over the nodes, since each has its own link to the storage.
            chosen = min(candidates, key=lambda rank: (loads[rank], rank % host_group.node, rank))
            whole = {}
            for name, entry in in_file_order(entries).items():
                whole[name] = self._schedule(entry, holders.get(name, {}), chosen, loads[chosen])
                loads[chosen] += entry.nbytes
            if chosen == self._rank:
                self.assigned[file_name] = whole
        self._outgoing.sort(key=lambda block: (block.offset, block.writer))

    def send(self, on_copied: Callable[[], None]) -> None:
        """Sends this rank's pieces to their writers, and calls `on_copied` after the last that trains."""
        buffer, failures = HostBuffer(), []
        end = max((index for index, block in enumerate(self._outgoing, 1) if block.entry.trains), default=0)

        def send_piece(block: _Block) -> None:
            piece = block.region.intersection(block.holders[self._rank])
            assert piece
            try:
                values = buffer.on_host(self._own_values(block, piece), block.entry.dtype)
            except Exception as error:
                failures.append(error)
                values = buffer.view(piece.shape, block.entry.dtype).zero_()
            self._host_group.send(bytes_of(values), block.writer)

        for block in self._outgoing[:end]:
            send_piece(block)
        on_copied()
        for block in self._outgoing[end:]:
            send_piece(block)
        if failures:
            raise failures[0]

    def discard_rest(self) -> None:
        """Receives the blocks that a failure has kept this rank from writing."""
        while self._incoming:
            self._receive(self._incoming.popleft())

    def _schedule(self, entry: TensorEntry, holders: _Holders, chosen: int, offset: int) -> TensorEntry:
        """Queues the blocks of a tensor that the rank `chosen` writes. Returns that rank's entry for it."""
        if holders.keys() <= {chosen} or self._rank not in (chosen, *holders):
            return entry
        frame, count = next(iter(holders.values())).frame, 0
        for region in Region.whole(frame).blocks(writer.BUFFER_BYTES // entry.dtype.itemsize):
            block = _Block(offset, chosen, entry, region, holders)
            if chosen == self._rank:
                self._incoming.append(block)
            elif region.intersection(holders[self._rank]):
                self._outgoing.append(block)
            offset, count = offset + region.numel * entry.dtype.itemsize, count + 1
        return TensorEntry(entry.shape, entry.dtype, partial(self._assemble, count), entry.trains)

    def _assemble(self, count: int) -> Iterator[Tensor]:
        """Yields the next `count` blocks, each in the memory of the one before."""
        for _ in range(count):
            values = self._receive(block := self._incoming.popleft())
            if (own := block.holders.get(self._rank)) and (piece := block.region.intersection(own)):
                own_values = self._received.on_host(self._own_values(block, piece), values.dtype)
                piece.within(block.region).of(values).copy_(own_values)
            yield values

    def _receive(self, block: _Block) -> Tensor:
        """Returns the block's values, with the other ranks' pieces in place."""
        values = self._assembled.view(block.region.shape, block.entry.dtype)
        buffers, strided, used = {}, [], 0
        for rank, held in block.holders.items():
            if rank != self._rank and (piece := block.region.intersection(held)):
                place = buffer = piece.within(block.region).of(values)
                if not place.is_contiguous():
                    buffer, used = self._received.view(piece.shape, values.dtype, used), used + piece.numel
                    strided.append((place, buffer))
                buffers[rank] = bytes_of(buffer)
        self._host_group.receive(buffers)
        for place, buffer in strided:
            place.copy_(buffer)
        return values

    def _own_values(self, block: _Block, piece: Region) -> Tensor:
        (values,) = block.entry.parts()
        assert isinstance(values, Tensor)
        return piece.within(block.holders[self._rank]).of(values)


def _find_holders(files: TensorFiles, host_group: HostGroup) -> Mapping[str, _Holders]:
    """Returns, on every rank, who holds what of each tensor that the ranks divide."""
    divided = {name: entry for entries in files.values() for name, entry in entries.items() if entry.box}
    holders: dict[str, dict[int, Region]] = defaultdict(dict)
    own = {name: entry.box for name, entry in divided.items() if entry.box and entry.is_primary}
    for rank, regions in enumerate(host_group.gather(own)):
        for name, region in regions.items():
            holders[name][rank] = region
    for name, entry in divided.items():
        if (held := sum(region.numel for region in holders[name].values())) != math.prod(entry.shape):
            raise OSError(
                errno.EIO, f"the ranks hold {held} of the {math.prod(entry.shape)} values of {name}"
            )
    return holders
