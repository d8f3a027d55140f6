"""The rows that a run evaluates on, which are held in memory and kept apart by their dataset."""

from collections.abc import Collection, Sequence
from copy import copy
from functools import partial
from pathlib import Path

from tigon.data.batching.windows import BatchItem, InMemoryEpochs, SampleOrder
from tigon.data.mixture import EncodedRow, LazyRow
from tigon.runtime.data_files import DATA_SUFFIXES
from tigon.runtime.files import COMPRESSED_SUFFIXES


class EvaluationData(InMemoryEpochs):
    """Evaluation rows, unpacked and in their own order."""

    def __init__(self, rows: Sequence[LazyRow], workers: int) -> None:
        sources: list[list[str]] = [[] for _ in rows]  # A row gives any number of batch items.

        def read(index: int) -> EncodedRow:
            encoded = rows[index]()
            sources[index] = [encoded.source] * len(encoded.items)
            return encoded

        super().__init__(
            [partial(read, index) for index in range(len(rows))], SampleOrder(None, None, workers)
        )
        self._sources = [source for own in sources for source in own]

    def by_dataset(self) -> dict[str, InMemoryEpochs]:
        """Returns each dataset's rows, under the name that its metrics get."""
        items: dict[str, list[BatchItem]] = {}
        for source, item in zip(self._sources, self.checked, strict=True):
            items.setdefault(source, []).append(item)
        return dict(zip(_short_names(items), map(self._only, items.values()), strict=True))

    def _only(self, items: Sequence[BatchItem]) -> InMemoryEpochs:
        part = copy(self)
        part.checked, part.size = items, len(items)
        return part


def _short_names(names: Collection[str]) -> list[str]:
    """Drops folders and suffixes from the datasets' names, unless two would then be the same."""
    short = [Path(name).name for name in names]
    for suffixes in (COMPRESSED_SUFFIXES, DATA_SUFFIXES):
        short = [Path(name).stem if Path(name).suffix.lower() in suffixes else name for name in short]
    return short if len(set(short)) == len(short) else list(names)
