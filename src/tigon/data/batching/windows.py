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

from tigon.data.corpus import Corpus, Reading, Row, StreamedRow
from tigon.data.examples import Example, Item
from tigon.data.fingerprint import media_files
from tigon.data.survey import Survey, read_all
from tigon.ops.library import kernels
from tigon.runtime.files import Origin

WHOLE_ROWS = 20_000  # A dataset of up to this many rows is read whole before training.
CHECKED_ROWS = 2_000  # Of a larger dataset, this many rows are checked.
WINDOW_ROWS = 2_048


class Entry(NamedTuple):
    """The examples that one row gave, with the row's place in its file."""

    origin: Origin
    item: Item
    # Reads the row again, where holding the bytes of its media would take too much memory.
    reread: Row | None = None

    @property
    def tokens(self) -> int:
        return sum(len(example.ids) for example in self.item)


Unit = Sequence[Entry]


class Window(NamedTuple):
    """A run of batch items that were read, packed and shuffled together."""

    units: Sequence[Unit]
    faults: Sequence[Reading] = ()  # The bad rows that were not known before training.
    rows: int = 0  # The number of rows that were read for it, bad ones included.
    start: float = 0.0  # The window's start and end are fractions of the epoch.
    end: float = 1.0
    digest: int | None = None  # In a stream, the hash of its rows up to this window's end.


@dataclass(frozen=True)
class Arrangement:
    """Packs and shuffles rows into batch items."""

    capacity: int | None  # The tokens in a packed row, or None without packing.
    seed: int | None  # None keeps the files' order.
    workers: int = 1

    def units(self, entries: Sequence[Entry]) -> list[Unit]:
        if self.capacity is None or not entries:
            return [[entry] for entry in entries]
        lengths = torch.tensor([min(entry.tokens, self.capacity) for entry in entries])
        rows: dict[int, list[Entry]] = {}
        for entry, row in zip(entries, kernels.fill_bins(lengths, self.capacity).tolist(), strict=True):
            rows.setdefault(row, []).append(entry)
        return list(rows.values())

    def order(self, size: int, salt: int) -> torch.Tensor:
        """Returns a permutation. With the epoch as `salt`, it is that of transformers' Trainer."""
        if self.seed is None:
            return torch.arange(size, dtype=torch.int32)
        return torch.randperm(size, generator=torch.Generator().manual_seed(self.seed + salt)).int()

    def window(self, rows: Sequence[Row], survey: Survey | None = None) -> Window:
        entries, faults = [], []
        for row, reading in zip(rows, read_all(rows, self.workers), strict=True):
            if survey:
                survey.add(reading)
            entries += [_entry(row, reading, item) for item in reading.items]
            faults += [reading] if reading.fault else []
        return Window(self.units(entries), faults, len(rows))

    def shuffled(self, window: Window, salt: int) -> Window:
        return window._replace(units=[window.units[i] for i in self.order(len(window.units), salt).tolist()])


class Epochs(Protocol):
    """Gives the windows of any epoch, and statistics of the rows that were read before training."""

    survey: Survey
    checked: Sequence[Unit]  # The batch items that were read before training.
    size: int | None  # The number of batch items in an epoch, which for large data is an estimate.

    def windows(self, epoch: int, first: int) -> Iterator[Window]: ...


class Whole:
    """A small dataset, which is tokenised before training and held in memory."""

    def __init__(self, rows: Sequence[Row], arrangement: Arrangement) -> None:
        self._arrangement, self.survey = arrangement, Survey()
        self.checked = arrangement.window(rows, self.survey).units
        self.size: int | None = len(self.checked)

    def windows(self, epoch: int, first: int) -> Iterator[Window]:
        yield self._arrangement.shuffled(Window(self.checked), epoch)


class Large:
    """A large dataset with an index, which is shuffled as a whole and read a window at a time."""

    def __init__(self, corpus: Corpus, arrangement: Arrangement) -> None:
        self._corpus, self._arrangement, self.survey = corpus, arrangement, Survey()
        self._loads: dict[int, int] = {}  # What a row adds to an epoch: tokens if packed, or else units.
        drawn = sorted(np.random.default_rng(0).choice(len(corpus), CHECKED_ROWS, replace=False).tolist())
        self.checked = arrangement.window([partial(self._weigh, i) for i in drawn], self.survey).units
        self.size: int | None = self._estimate(drawn)

    def windows(self, epoch: int, first: int) -> Iterator[Window]:
        total = len(self._corpus)
        order = self._arrangement.order(total, epoch)
        for start in range(first * WINDOW_ROWS, total, WINDOW_ROWS):
            rows = rows_of(self._corpus, order[start : start + WINDOW_ROWS].tolist())
            window = self._arrangement.window(rows)
            if len(window.units) + len(window.faults) != len(rows):  # Rows were packed, or split.
                window = self._arrangement.shuffled(window, start + epoch)
            yield window._replace(start=start / total, end=(start + len(rows)) / total)

    def _weigh(self, index: int) -> Reading:
        reading, capacity = self._corpus.read(index), self._arrangement.capacity
        self._loads[index] = sum(
            min(Entry(reading.origin, item).tokens, capacity) if capacity else 1 for item in reading.items
        )
        return reading

    def _estimate(self, drawn: list[int]) -> int:
        """A few long rows may hold most of the text, so more are drawn, evenly spaced over the bytes."""
        sizes, extra = self._corpus.sizes(), CHECKED_ROWS // 4
        total = sizes.sum()
        by_bytes = np.searchsorted(sizes.cumsum(), (np.arange(extra) + 0.5) * total / extra).tolist()
        unread = (partial(self._weigh, index) for index in set(by_bytes).difference(drawn))
        deque(read_all(unread, self._arrangement.workers), maxlen=0)
        # Each draw counts inversely to how often its row is expected in the two together.
        both = drawn + by_bytes
        expected = len(drawn) / len(sizes) + extra * sizes[both] / total
        loads = np.array([self._loads[index] for index in both])
        # Summing only what differs from one keeps the count exact where each row is a unit.
        load = len(sizes) + ((loads - 1) / expected).sum()
        # What the checked rows miss, or have too much of, is long rows, whose pieces fill their units.
        scale = len(sizes) / len(drawn)
        missed = (load - scale * loads[: len(drawn)].sum()) / (self._arrangement.capacity or 1)
        return max(1, round(float(scale * len(self.checked) + missed)))


class Streamed:
    """A dataset that is read front to back, and shuffled within each window."""

    def __init__(
        self, open_stream: Callable[[], Iterator[StreamedRow]], arrangement: Arrangement, buffer_size: int
    ) -> None:
        self._open, self._arrangement, self._buffer_size = open_stream, arrangement, buffer_size
        self.survey = Survey()
        self.size: int | None = None
        self.checked = arrangement.window(list(islice(open_stream(), CHECKED_ROWS)), self.survey).units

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
            window = self._arrangement.window(some)._replace(end=0.0, digest=digest.intdigest())
            yield self._arrangement.shuffled(window, number * self._buffer_size + epoch)


def rows_of(corpus: Corpus, indices: Iterable[int] | None = None) -> list[Row]:
    return [partial(corpus.read, index) for index in (range(len(corpus)) if indices is None else indices)]


def epochs_of(corpus: Corpus, arrangement: Arrangement) -> Epochs:
    return Whole(rows_of(corpus), arrangement) if len(corpus) <= WHOLE_ROWS else Large(corpus, arrangement)


def _entry(row: Row, reading: Reading, item: Item) -> Entry:
    if not any(map(_holds_bytes, item)):
        return Entry(reading.origin, item)
    return Entry(reading.origin, tuple(replace(example, images=(), videos=()) for example in item), row)


def _holds_bytes(example: Example) -> bool:
    return any(isinstance(file, bytes) for file in media_files(example))
