"""An epoch as windows of batch items. A batch item is a sample, a preference pair or a packed row, and
counts once towards the batch size.

A small dataset is one window, read whole before training. Larger ones and streams are read a window at a
time, so neither the start nor the memory grows with them.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice, starmap
from typing import NamedTuple, Protocol

import numpy as np
import torch
from xxhash import xxh3_64

from tigon.data.batching.reading import ReadRow, SharedReading, holds_media
from tigon.data.examples import ExampleGroup
from tigon.data.mixture import EncodedRow, IndexedDataset, LazyRow, StreamedRow
from tigon.data.stats import DataStats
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
    first_medium: int = 0  # A hash of its first image's or video's path or bytes.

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
    """Reads rows, and packs and shuffles them into batch items."""

    capacity: int | None  # The tokens in a packed row, or None without packing.
    seed: int | None  # None keeps the files' order.
    workers: int = 1
    reading: SharedReading = field(default_factory=SharedReading)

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

    def read(self, rows: Sequence[LazyRow]) -> list[ReadRow]:
        return self.reading.read(rows, self.workers)

    def windows(self, row_lists: Iterable[Sequence[LazyRow]]) -> Iterator[Window]:
        """Yields a window for each list of rows. The next is read while this one trains."""
        return starmap(self.window, self.reading.read_ahead(row_lists, self.workers))

    def window(
        self, rows: Sequence[LazyRow], read: Sequence[ReadRow], stats: DataStats | None = None
    ) -> Window:
        entries: list[RowEntry] = []
        faults = []
        for row, (encoded, first_media) in zip(rows, read, strict=True):
            if stats:
                stats.add(encoded)
            entries += map(partial(_entry, row, encoded.origin), encoded.items, first_media)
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
        self.checked = sample_order.window(rows, sample_order.read(rows), self.stats).batch_items
        self.size: int | None = len(self.checked)

    def windows(self, epoch: int, first: int) -> Iterator[Window]:
        yield self._sample_order.shuffled(Window(self.checked), epoch)


class WindowedEpochs:
    """A large dataset with an index, which is shuffled as a whole and read a window at a time."""

    def __init__(self, dataset: IndexedDataset, sample_order: SampleOrder) -> None:
        self._dataset, self._sample_order, self.stats = dataset, sample_order, DataStats()
        sampled = sorted(np.random.default_rng(0).choice(len(dataset), CHECKED_ROWS, replace=False).tolist())
        read = sample_order.read(rows := rows_of(dataset, sampled))
        self.checked = sample_order.window(rows, read, self.stats).batch_items
        self.size: int | None = self._estimate(sampled, read)

    def windows(self, epoch: int, first: int) -> Iterator[Window]:
        total = len(self._dataset)
        order, starts = self._sample_order.order(total, epoch), range(first * WINDOW_ROWS, total, WINDOW_ROWS)
        row_lists = (rows_of(self._dataset, order[start : start + WINDOW_ROWS].tolist()) for start in starts)
        for start, read in zip(starts, self._sample_order.windows(row_lists), strict=True):
            is_regrouped = (
                len(read.batch_items) + len(read.faults) != read.rows
            )  # Rows were packed, or split.
            window = self._sample_order.shuffled(read, start + epoch) if is_regrouped else read
            yield window._replace(start=start / total, end=(start + read.rows) / total)

    def _load(self, row: ReadRow) -> int:
        """Returns what a row adds to an epoch: its tokens if rows are packed, or else its batch items."""
        capacity, (encoded, _) = self._sample_order.capacity, row
        return sum(
            min(RowEntry(encoded.origin, item).tokens, capacity) if capacity else 1 for item in encoded.items
        )

    def _estimate(self, sampled: list[int], read: list[ReadRow]) -> int:
        """A few long rows may hold most of the text, so more are sampled, evenly spaced over the bytes."""
        sizes, extra = self._dataset.sizes(), CHECKED_ROWS // 4
        total = sizes.sum()
        by_bytes = np.searchsorted(sizes.cumsum(), (np.arange(extra) + 0.5) * total / extra).tolist()
        unread = sorted(set(by_bytes).difference(sampled))
        read = read + self._sample_order.read(rows_of(self._dataset, unread))
        load_of = dict(zip(sampled + unread, map(self._load, read), strict=True))
        # Each draw counts inversely to how often its row is expected in the two together.
        both = sampled + by_bytes
        expected = len(sampled) / len(sizes) + extra * sizes[both] / total
        loads = np.array([load_of[index] for index in both])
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
        rows = list(islice(open_stream(), CHECKED_ROWS))
        self.checked = sample_order.window(rows, sample_order.read(rows), self.stats).batch_items

    def windows(self, epoch: int, first: int) -> Iterator[Window]:
        digests: dict[int, int] = {}

        def row_lists() -> Iterator[list[StreamedRow]]:
            rows, digest = self._open(), xxh3_64()
            for number in count():
                if not (some := list(islice(rows, self._buffer_size))):
                    return
                for row in some:
                    digest.update(repr(row.stored).encode())
                if number >= first:
                    digests[number] = digest.intdigest()
                    yield some

        for number, read in enumerate(self._sample_order.windows(row_lists()), first):
            window = read._replace(end=0.0, digest=digests.pop(number))
            yield self._sample_order.shuffled(window, number * self._buffer_size + epoch)


def rows_of(dataset: IndexedDataset, indices: Iterable[int] | None = None) -> list[LazyRow]:
    return [partial(dataset.read, index) for index in (range(len(dataset)) if indices is None else indices)]


def epochs_of(dataset: IndexedDataset, sample_order: SampleOrder) -> EpochSource:
    return (
        InMemoryEpochs(rows_of(dataset), sample_order)
        if len(dataset) <= IN_MEMORY_ROWS
        else WindowedEpochs(dataset, sample_order)
    )


def _entry(row: LazyRow, origin: Origin, item: ExampleGroup, first_medium: int) -> RowEntry:
    if not holds_media(item):
        return RowEntry(origin, item, None, first_medium)
    return RowEntry(origin, tuple(replace(each, images=(), videos=()) for each in item), row, first_medium)
