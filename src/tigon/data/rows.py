"""A dataset's rows as they are stored, whatever kind of file holds them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from tigon.data.files import Origin
from tigon.data.sources import CSV_SUFFIXES, JSON_SUFFIXES, TEXT_SUFFIXES, HubDataset, Source
from tigon.data.text_rows import Csv, IndexedText, Json, PlainText, TextFile
from tigon.errors import TigonError

_TEXT_FILES: dict[str, type[TextFile]] = {
    **dict.fromkeys(JSON_SUFFIXES, Json),
    **dict.fromkeys(CSV_SUFFIXES, Csv),
    **dict.fromkeys(TEXT_SUFFIXES, PlainText),
}


class _Part(Protocol):
    def __len__(self) -> int: ...
    def origin(self, index: int) -> Origin: ...
    def row(self, index: int) -> object: ...
    def sizes(self) -> Iterable[int]: ...


class Rows:
    """Random access from any thread. A row that cannot be parsed raises TigonError only when it is read."""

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
        """In stored bytes."""
        return np.fromiter(chain.from_iterable(part.sizes() for part in self._parts), np.int64, len(self))

    def _locate(self, index: int) -> tuple[_Part, int]:
        index = range(len(self))[index]
        part = bisect_right(self._starts, index) - 1
        return self._parts[part], index - self._starts[part]


def open_rows(source: Source) -> Rows:
    parts: list[_Part] = []
    for place in _places(source):
        if file := _text_file(place):
            parts.append(IndexedText(file))
        else:
            from tigon.data.table_rows import IndexedTable

            parts.append(IndexedTable(place))
    return Rows(parts)


def stream_rows(source: Source) -> Iterator[tuple[Origin, object | TigonError]]:
    """Front to back, with no index. A row that cannot be parsed is yielded as its error."""
    for place in _places(source):
        if file := _text_file(place):
            yield from file.stream()
        else:
            from tigon.data.table_rows import stream_table

            yield from stream_table(place)


def _places(source: Source) -> Sequence[Path | HubDataset]:
    return [source.hub] if source.hub else source.files


def _text_file(place: Path | HubDataset) -> TextFile | None:
    if isinstance(place, Path) and (kind := _TEXT_FILES.get(place.suffix.lower())):
        return kind(place)
    return None
