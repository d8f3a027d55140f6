"""The rows of several datasets as one list or one stream, read on demand."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from tigon.data.examples import ExampleGroup, RowEncoder
from tigon.data.readers.rows import open_rows, stream_rows
from tigon.data.readers.sources import Source
from tigon.errors import TigonError
from tigon.runtime import heartbeat
from tigon.runtime.files import Origin

MixStrategy = Literal["concat", "interleave_under", "interleave_over"]
_DRAWS = 1000  # The datasets library draws this many turns at a time.


class EncodedRow(NamedTuple):
    """The examples that one row gave, or else the reason why it gave none."""

    source: str
    origin: Origin
    items: Sequence[ExampleGroup] = ()
    fault: str = ""
    is_held_out: bool = False  # It is also an evaluation row, and so gives no items.


# Reads one row, which takes a while and may be done on any thread, any number of times.
LazyRow = Callable[[], EncodedRow]


@dataclass(frozen=True, slots=True)
class StreamedRow:
    """A row of a stream, which is encoded when it is called."""

    read: LazyRow
    stored: object  # The row as its file holds it.

    def __call__(self) -> EncodedRow:
        return self.read()


class IndexedDataset(Protocol):
    """A dataset whose rows can be read in any order."""

    def __len__(self) -> int: ...
    def read(self, index: int) -> EncodedRow: ...
    def sizes(self) -> NDArray[np.int64]:
        """Estimates each row's size, without reading any."""


@dataclass(frozen=True)
class MixSettings:
    """The settings by which several datasets are combined."""

    strategy: MixStrategy = "concat"
    probabilities: Sequence[float] | None = None
    max_samples: int | None = None  # This limit applies to each dataset.
    seed: int = 42

    def turns(self, sources: int) -> Iterator[NDArray[np.int64]]:
        """Yields, without end, the index of the dataset from which each row is taken."""
        generator = np.random.default_rng(self.seed)
        while self.probabilities:
            yield generator.choice(
                sources, size=_DRAWS, p=np.divide(self.probabilities, sum(self.probabilities))
            )
        while True:
            yield np.arange(_DRAWS * sources) % sources


def try_encode(source: str, origin: Origin, encode: Callable[[], Sequence[ExampleGroup]]) -> EncodedRow:
    """Encodes a row, and turns bad input into a result that names the cause."""
    try:
        return EncodedRow(source, origin, encode())
    except (TigonError, OSError) as error:
        return EncodedRow(source, origin, fault=str(error))


class MixedDatasets:
    """Several datasets, concatenated or interleaved, with random access to their rows."""

    def __init__(self, sources: Sequence[Source], encoder: RowEncoder, mixing: MixSettings) -> None:
        self._sources, self._encoder = sources, encoder
        self._rows = [open_rows(source, _column_names(source, encoder)) for source in sources]
        picks = [_picked(len(rows), source, mixing) for rows, source in zip(self._rows, sources, strict=True)]
        sizes = self.source_sizes = [len(picked) for picked in picks]
        if mixing.strategy == "concat" or len(sources) == 1:
            self._owners = np.repeat(np.arange(len(sources), dtype=np.uint16), sizes)
        else:
            self._owners = _interleaved(sizes, mixing).astype(np.uint16)
        self._places = np.empty(len(self._owners), np.uint32)
        for owner, picked in enumerate(picks):
            own = self._owners == owner
            self._places[own] = np.resize(picked, own.sum())

    def __len__(self) -> int:
        return len(self._owners)

    def row(self, index: int) -> tuple[Source, object]:
        owner = self._owners[index]
        return self._sources[owner], self._rows[owner][int(self._places[index])][1]

    def read(self, index: int) -> EncodedRow:
        source, rows = self._sources[self._owners[index]], self._rows[self._owners[index]]
        origin = rows.origin(int(self._places[index]))
        own = source.for_file(origin.file)
        return try_encode(source.name, origin, lambda: self._encoder.encode(self.row(index)[1], own))

    def sizes(self) -> NDArray[np.int64]:
        return self._in_mixed_order([rows.sizes() for rows in self._rows])

    def digests(self) -> NDArray[np.uint64]:
        """Returns a hash for each row.

        It is equal for a row's copies, whether its file or the mixing repeats it.
        """
        # Equal bytes in two datasets may name different media, so each dataset has its own digests.
        return self._in_mixed_order([rows.digests() ^ np.uint64(n) for n, rows in enumerate(self._rows)])

    def _in_mixed_order(self, values: Sequence[NDArray[Any]]) -> NDArray[Any]:
        starts = np.cumsum([0, *map(len, self._rows)])
        return np.asarray(np.concatenate(values)[starts[self._owners] + self._places])


@dataclass(frozen=True)
class Subset:
    """Some rows of a dataset, in a given order."""

    dataset: IndexedDataset
    indices: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, index: int) -> EncodedRow:
        return self.dataset.read(int(self.indices[index]))

    def sizes(self) -> NDArray[np.int64]:
        return self.dataset.sizes()[self.indices]


def stream(sources: Sequence[Source], encoder: RowEncoder, mixing: MixSettings) -> Iterator[StreamedRow]:
    """Reads the datasets once, front to back."""

    def encode(row: object, source: Source) -> Sequence[ExampleGroup]:
        if isinstance(row, TigonError):
            raise row
        return encoder.encode(row, source)

    def rows_of(source: Source) -> Iterator[StreamedRow]:
        if source.num_samples or source.percent:
            raise TigonError(f"dataset {source.name!r} has num_samples, which needs streaming: false.")
        for origin, row in islice(stream_rows(source, _column_names(source, encoder)), mixing.max_samples):
            heartbeat.beat()  # A resumed run passes over rows without encoding them.
            read = partial(
                try_encode, source.name, origin, partial(encode, row, source.for_file(origin.file))
            )
            yield StreamedRow(read, None if isinstance(row, TigonError) else row)

    streams = [rows_of(source) for source in sources]
    if mixing.strategy == "concat":
        yield from chain.from_iterable(streams)
        return
    finished: set[int] = set()
    for owner in chain.from_iterable(mixing.turns(len(sources))):
        if (row := next(streams[owner], None)) is None:
            finished.add(owner)
            if mixing.strategy == "interleave_under" or len(finished) == len(sources):
                return
            streams[owner] = rows_of(sources[owner])
            row = next(streams[owner], None)
        if row is not None:
            yield row


def _column_names(source: Source, encoder: RowEncoder) -> list[str]:
    """The names that the user has declared for a dataset's columns."""
    declared = vars(source.row_format.columns) if source.row_format else encoder.column_settings.columns
    return [
        name.strip() for names in declared.values() if isinstance(names, str) for name in names.split(",")
    ]


def _picked(count: int, source: Source, mixing: MixSettings) -> NDArray[np.uint32]:
    if not count:
        raise TigonError(f"dataset {source.name!r} has no rows.")
    if not (wanted := source.rows_to_draw(count)):
        return np.arange(min(count, mixing.max_samples or count), dtype=np.uint32)
    generator = np.random.default_rng(mixing.seed)
    drawn = generator.permutation(count)[:wanted]
    topped = np.concatenate([drawn, generator.choice(count, wanted - len(drawn))])
    return topped[: mixing.max_samples].astype(np.uint32)


def _interleaved(sizes: Sequence[int], mixing: MixSettings) -> NDArray[np.int64]:
    """Returns the turns up to the one that exhausts the first dataset, or the last."""
    if not mixing.probabilities:  # The last round is finished, as in the datasets library.
        return np.tile(np.arange(len(sizes)), (min if mixing.strategy == "interleave_under" else max)(sizes))
    blocks, counts = [], np.zeros(len(sizes), np.int64)
    is_over = np.any if mixing.strategy == "interleave_under" else np.all
    for block in mixing.turns(len(sizes)):
        running = counts + np.cumsum(block[:, None] == np.arange(len(sizes)), axis=0)
        if len(ends := np.flatnonzero(is_over(running >= sizes, axis=1))):
            blocks.append(block[: ends[0] + 1])
            break
        blocks.append(block)
        counts = running[-1]
    return np.concatenate(blocks)
