"""An epoch as windows of batch items. A batch item is a sample, a preference pair or a packed row, and
counts once towards the batch size.

A small dataset is one window, read whole before training. Larger ones and streams are read a window at a
time, so neither the start nor the memory grows with them.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import NamedTuple, Protocol

import numpy as np
import torch
from xxhash import xxh3_64

from tigon.data.examples import Example, ExampleGroup
from tigon.data.fingerprint import media_files
from tigon.data.mixture import EncodedRow, IndexedDataset, LazyRow, StreamedRow
from tigon.data.stats import DataStats, read_all
from tigon.ops.library import kernels
from tigon.runtime.files import Origin

IN_MEMORY_ROWS = 20_000  # A dataset of up to this many rows is read whole before training.
CHECKED_ROWS = 2_000  # Of a larger dataset, this many rows are checked.
WINDOW_ROWS = 2_048


class RowEntry(NamedTuple):
    """The examples that one row gave, with the row's place in its file."""

    origin: Origin
    item: ExampleGroup
    # Reads the row again, where holding the bytes of its media would take too much memory.
    reread: LazyRow | None = None
    first_medium: int = 0  # A hash of its first image's or video's path or bytes, valid in this process.

    @property
    def tokens(self) -> int:
        return sum(len(example.ids) for example in self.item)


BatchItem = Sequence[RowEntry]


class Window(NamedTuple):
    """A run of batch items that were read, packed and shuffled together."""

    batch_items: Sequence[BatchItem]
    faults: Sequence[EncodedRow] = ()  # The bad rows that were not known before training.
    rows: int = 0  # The number of rows that were read for it, bad ones included.
    start: float = 0.0  # The window's start and end are fractions of the epoch.
    end: float = 1.0
    digest: int | None = None  # In a stream, the hash of its rows up to this window's end.


@dataclass(frozen=True)
class SampleOrder:
    """Packs and shuffles rows into batch items."""

    capacity: int | None  # The tokens in a packed row, or None without packing.
    seed: int | None  # None keeps the files' order.
    workers: int = 1

    def batch_items(self, entries: Sequence[RowEntry]) -> list[BatchItem]:
        if self.capacity is None or not entries:
            return [[entry] for entry in entries]
        lengths = torch.tensor([min(entry.tokens, self.capacity) for entry in entries])
        rows: dict[int, list[RowEntry]] = {}
        for entry, row in zip(entries, kernels.fill_bins(lengths, self.capacity).tolist(), strict=True):
            rows.setdefault(row, []).append(entry)
        return list(rows.values())

    def order(self, size: int, salt: int) -> torch.Tensor:
        """Returns a permutation. With the epoch as `salt`, it is that of transformers' Trainer."""
        if self.seed is None:
            return torch.arange(size, dtype=torch.int32)
        return torch.randperm(size, generator=torch.Generator().manual_seed(self.seed + salt)).int()

    def window(self, rows: Sequence[LazyRow], stats: DataStats | None = None) -> Window:
        entries, faults = [], []
        for row, encoded in zip(rows, read_all(rows, self.workers), strict=True):
            if stats:
                stats.add(encoded)
            entries += [_entry(row, encoded, item) for item in encoded.items]
            faults += [encoded] if encoded.fault else []
        return Window(self.batch_items(entries), faults, len(rows))

    def shuffled(self, window: Window, salt: int) -> Window:
        return window._replace(
            batch_items=[window.batch_items[i] for i in self.order(len(window.batch_items), salt).tolist()]
        )


class EpochSource(Protocol):
    """Gives the windows of any epoch, and statistics of the rows that were read before training."""

    stats: DataStats
    checked: Sequence[BatchItem]  # The batch items that were read before training.
    size: int | None  # The number of batch items in an epoch, which for large data is an estimate.

    def windows(self, epoch: int, first: int) -> Iterator[Window]: ...


class InMemoryEpochs:
    """A small dataset, which is tokenised before training and held in memory."""

    def __init__(self, rows: Sequence[LazyRow], sample_order: SampleOrder) -> None:
        self._sample_order, self.stats = sample_order, DataStats()
        self.checked = sample_order.window(rows, self.stats).batch_items
        self.size: int | None = len(self.checked)

    def windows(self, epoch: int, first: int) -> Iterator[Window]:
        yield self._sample_order.shuffled(Window(self.checked), epoch)


class WindowedEpochs:
    """A large dataset with an index, which is shuffled as a whole and read a window at a time."""

    def __init__(self, dataset: IndexedDataset, sample_order: SampleOrder) -> None:
        self._dataset, self._sample_order, self.stats = dataset, sample_order, DataStats()
        self._loads: dict[
            int, int
        ] = {}  # What a row adds to an epoch: tokens if packed, or else batch items.
        sampled = sorted(np.random.default_rng(0).choice(len(dataset), CHECKED_ROWS, replace=False).tolist())
        self.checked = sample_order.window([partial(self._weigh, i) for i in sampled], self.stats).batch_items
        self.size: int | None = self._estimate(sampled)

    def windows(self, epoch: int, first: int) -> Iterator[Window]:
        total = len(self._dataset)
        order = self._sample_order.order(total, epoch)
        for start in range(first * WINDOW_ROWS, total, WINDOW_ROWS):
            rows = rows_of(self._dataset, order[start : start + WINDOW_ROWS].tolist())
            window = self._sample_order.window(rows)
            if len(window.batch_items) + len(window.faults) != len(rows):  # Rows were packed, or split.
                window = self._sample_order.shuffled(window, start + epoch)
            yield window._replace(start=start / total, end=(start + len(rows)) / total)

    def _weigh(self, index: int) -> EncodedRow:
        encoded, capacity = self._dataset.read(index), self._sample_order.capacity
        self._loads[index] = sum(
            min(RowEntry(encoded.origin, item).tokens, capacity) if capacity else 1 for item in encoded.items
        )
        return encoded

    def _estimate(self, sampled: list[int]) -> int:
        """A few long rows may hold most of the text, so more are sampled, evenly spaced over the bytes."""
        sizes, extra = self._dataset.sizes(), CHECKED_ROWS // 4
        total = sizes.sum()
        by_bytes = np.searchsorted(sizes.cumsum(), (np.arange(extra) + 0.5) * total / extra).tolist()
        unread = (partial(self._weigh, index) for index in set(by_bytes).difference(sampled))
        deque(read_all(unread, self._sample_order.workers), maxlen=0)
        # Each draw counts inversely to how often its row is expected in the two together.
        both = sampled + by_bytes
        expected = len(sampled) / len(sizes) + extra * sizes[both] / total
        loads = np.array([self._loads[index] for index in both])
        # Summing only what differs from one keeps the count exact where each row is one batch item.
        load = len(sizes) + ((loads - 1) / expected).sum()
        # What the checked rows miss, or have too much of, is long rows, whose pieces fill their batch items.
        scale = len(sizes) / len(sampled)
        missed = (load - scale * loads[: len(sampled)].sum()) / (self._sample_order.capacity or 1)
        return max(1, round(float(scale * len(self.checked) + missed)))


class StreamedEpochs:
    """A dataset that is read front to back, and shuffled within each window."""

    def __init__(
        self, open_stream: Callable[[], Iterator[StreamedRow]], sample_order: SampleOrder, buffer_size: int
    ) -> None:
        self._open, self._sample_order, self._buffer_size = open_stream, sample_order, buffer_size
        self.stats = DataStats()
        self.size: int | None = None
        self.checked = sample_order.window(list(islice(open_stream(), CHECKED_ROWS)), self.stats).batch_items

    def windows(self, epoch: int, first: int) -> Iterator[Window]:
        rows, digest = self._open(), xxh3_64()
        for number in count():
            some = list(islice(rows, self._buffer_size))
            for row in some:
                digest.update(repr(row.stored).encode())
            if not some:
                return
            if number < first:
                continue
            window = self._sample_order.window(some)._replace(end=0.0, digest=digest.intdigest())
            yield self._sample_order.shuffled(window, number * self._buffer_size + epoch)


def rows_of(dataset: IndexedDataset, indices: Iterable[int] | None = None) -> list[LazyRow]:
    return [partial(dataset.read, index) for index in (range(len(dataset)) if indices is None else indices)]


def epochs_of(dataset: IndexedDataset, sample_order: SampleOrder) -> EpochSource:
    return (
        InMemoryEpochs(rows_of(dataset), sample_order)
        if len(dataset) <= IN_MEMORY_ROWS
        else WindowedEpochs(dataset, sample_order)
    )


def _entry(row: LazyRow, encoded: EncodedRow, item: ExampleGroup) -> RowEntry:
    medium = hash(next((file for example in item for file in media_files(example)), None))
    if not any(map(_holds_bytes, item)):
        return RowEntry(encoded.origin, item, None, medium)
    return RowEntry(encoded.origin, tuple(replace(each, images=(), videos=()) for each in item), row, medium)


def _holds_bytes(example: Example) -> bool:
    return any(isinstance(file, bytes) for file in media_files(example))
