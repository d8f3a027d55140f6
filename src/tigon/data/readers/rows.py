"""A dataset's rows as they are stored, whatever kind of file holds them."""

from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tigon.data.readers.csv_rows import Csv
from tigon.data.readers.sources import HubDataset, Source
from tigon.data.readers.text_rows import IndexedText, Json, PlainText, TextFile
from tigon.errors import TigonError
from tigon.runtime.data_files import CSV_SUFFIXES, JSON_SUFFIXES, TEXT_SUFFIXES
from tigon.runtime.files import Origin, format_suffix

# A CSV file's header names some of these, or of the columns that the user declared. A title does not.
_USUAL_COLUMNS = """
    messages conversations conversation instruction input query prompt question problem output response
    completion answer solution chosen rejected system text content image images video videos
"""


class _Part(Protocol):
    def __len__(self) -> int: ...
    def origin(self, index: int) -> Origin: ...
    def row(self, index: int) -> object: ...
    def sizes(self) -> Iterable[int]: ...
    def digests(self) -> Iterable[int]: ...


class Rows:
    """Gives random access to a dataset's rows, from any thread.

    A row that cannot be parsed raises TigonError only when it is read.
    """

    def __init__(self, parts: Sequence[_Part]) -> None:
        self._parts = parts
        self._starts = list(accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> tuple[Origin, object]:
        part, index = self._locate(index)
        return part.origin(index), part.row(index)

    def origin(self, index: int) -> Origin:
        part, index = self._locate(index)
        return part.origin(index)

    def sizes(self) -> NDArray[np.int64]:
        """Returns each row's size in stored bytes."""
        return np.fromiter(chain.from_iterable(part.sizes() for part in self._parts), np.int64, len(self))

    def digests(self) -> NDArray[np.uint64]:
        """Returns a hash of each row as it is stored, so that copies have the same one."""
        return np.fromiter(chain.from_iterable(part.digests() for part in self._parts), np.uint64, len(self))

    def _locate(self, index: int) -> tuple[_Part, int]:
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        return self._parts[part], index - self._starts[part]


def open_rows(source: Source, column_names: Collection[str] = ()) -> Rows:
    """Indexes a dataset's files. `column_names` help to find a CSV file's header."""
    parts: list[_Part] = [] if source.rows is None else [source.rows]
    for place in _places(source):
        if file := _text_file(place, column_names):
            parts.append(IndexedText(file))
        else:
            from tigon.data.readers.table_rows import IndexedTable

            parts.append(IndexedTable(place))
    return Rows(parts)


def stream_rows(
    source: Source, column_names: Collection[str] = ()
) -> Iterator[tuple[Origin, object | TigonError]]:
    """Reads a dataset front to back, with no index. A row that cannot be parsed is yielded as its error."""
    if source.rows is not None:
        yield from source.rows.stream()
    for place in _places(source):
        if file := _text_file(place, column_names):
            yield from file.stream()
        else:
            from tigon.data.readers.table_rows import stream_table

            yield from stream_table(place)


def stored_files(source: Source, *, streaming: bool) -> Sequence[Path]:
    """The local files that hold a dataset. One that is streamed from the hub has none."""
    if source.hub and not streaming:
        from tigon.data.readers.table_rows import cached_files

        return cached_files(source.hub)
    return source.files


def _places(source: Source) -> Sequence[Path | HubDataset]:
    return [source.hub] if source.hub else source.files


def _text_file(place: Path | HubDataset, column_names: Collection[str]) -> TextFile | None:
    if isinstance(place, HubDataset):
        return None
    if (suffix := format_suffix(place)) in CSV_SUFFIXES:
        return Csv(place, [*_USUAL_COLUMNS.split(), *column_names])
    return Json(place) if suffix in JSON_SUFFIXES else PlainText(place) if suffix in TEXT_SUFFIXES else None
