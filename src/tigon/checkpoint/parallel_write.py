"""Lets several ranks fill one file, even on NFS, where a client may write back a whole page for one byte.

A rank writes in place only the aligned blocks that are entirely its own. It appends the rest of its bytes,
its fragments, to a file of its own. Once all ranks have closed their files, one rank merges the fragments
into each shared file. So no page is ever written by two ranks at once.
"""

import json
import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import BinaryIO

import numpy as np

from tigon.parallel.shards import Region
from tigon.runtime import heartbeat

BLOCK_BYTES = 2**16  # This is the largest page size in use.
_SHORTEST_RUN_BYTES = 2**20  # Shorter runs are quicker to merge as one strided array than to write singly.
_MERGE_BYTES = 2**22

# A destination is a count of a tensor's next bytes, and a function that writes data at an offset in them.
Destination = tuple[int, Callable[[int, memoryview], object]]


class PartWriter:
    """Decides where each byte of a rank's shards goes.

    Without a `fragments` file, all are written in place.
    """

    def __init__(self, fragments: BinaryIO | None = None) -> None:
        self._fragments = fragments
        self.sizes: Counter[str] = Counter()  # This counts the rank's bytes in each file.
        self.spans: dict[str, list[list[int]]] = defaultdict(list)  # These locate each file's fragments.

    def destinations(
        self, name: str, descriptor: int, offset: int, box: Region, itemsize: int
    ) -> Iterator[Destination]:
        """Yields in order the destinations of a box of the tensor that starts at `offset` in a file."""
        if not (size := math.prod(box.shape) * itemsize):
            return
        self.sizes[name] += size
        first = next(box.runs())
        if self._fragments and len(first) * itemsize < min(size, _SHORTEST_RUN_BYTES):
            strides = [math.prod(box.frame[dim + 1 :]) * itemsize for dim in range(len(box.frame))]
            shape = [*box.shape[:-1], box.shape[-1] * itemsize]
            yield self._fragment(name, offset + first.start * itemsize, shape, [*strides[:-1], 1])
            return
        block = BLOCK_BYTES if self._fragments else 1
        for run in box.runs():
            start, end = offset + run.start * itemsize, offset + run.stop * itemsize
            low = min(end, start + -start % block)
            high = max(low, end - end % block)
            if start < low:
                yield self._fragment(name, start, [low - start], [1])
            if low < high:
                yield high - low, partial(_write_after, descriptor, low)
            if high < end:
                yield self._fragment(name, high, [end - high], [1])

    def _fragment(self, name: str, start: int, shape: list[int], strides: list[int]) -> Destination:
        """A fragment is a line of JSON that gives its place as a strided array of bytes, then those bytes."""
        file = self._fragments
        assert file
        place, size, spans = file.tell(), math.prod(shape), self.spans[name]
        if not spans or spans[-1][1] != place:
            spans.append([place, place])
        spans[-1][1] += file.write(json.dumps([start, shape, strides]).encode() + b"\n") + size
        return size, lambda _, data: file.write(data)


def merge_fragments(descriptor: int, fragments: BinaryIO, spans: Sequence[Sequence[int]]) -> None:
    """Copies a rank's fragments of a file into it. The file must be open for reading and writing."""
    for first, last in spans:
        fragments.seek(first)
        while fragments.tell() < last:
            start, shape, strides = json.loads(fragments.readline())
            _merge(descriptor, fragments, start, shape, strides)


def write_at(descriptor: int, offset: int, data: memoryview) -> None:
    """Writes all of `data` at an offset, continuing after short writes."""
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written


def _write_after(descriptor: int, start: int, offset: int, data: memoryview) -> None:
    write_at(descriptor, start + offset, data)


def _merge(descriptor: int, fragments: BinaryIO, start: int, shape: list[int], strides: list[int]) -> None:
    extent = 1 + sum((count - 1) * stride for count, stride in zip(shape, strides, strict=True))
    if extent > _MERGE_BYTES:
        dim = next(dim for dim, count in enumerate(shape) if count > 1)
        half = shape[dim] // 2
        for skipped, count in ((0, half), (half, shape[dim] - half)):
            part = [*shape[:dim], count, *shape[dim + 1 :]]
            _merge(descriptor, fragments, start + skipped * strides[dim], part, strides)
        return
    values = np.frombuffer(fragments.read(math.prod(shape)), np.uint8).reshape(shape)
    region = bytearray(os.pread(descriptor, extent, start) if values.size < extent else extent)
    np.ndarray(shape, np.uint8, region, strides=strides)[...] = values
    write_at(descriptor, start, memoryview(region))
    heartbeat.beat()
