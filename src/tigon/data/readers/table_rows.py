"""The rows of Parquet files, Arrow files and hub datasets. Media stay as they are stored, undecoded."""

import glob
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import accumulate, count, repeat
from pathlib import Path
from typing import Any

import pyarrow as pa
from xxhash import xxh3_64_intdigest

from tigon.data.readers.sources import HubDataset
from tigon.errors import TigonError
from tigon.runtime.files import MAX_ROW_BYTES, Origin

_STREAMED_ROWS = 64  # Few, since each may hold photos.
_COMPARED_ROW_BYTES = 2**13


class IndexedTable:
    """Gives random access to record batches that are mapped from disk."""

    def __init__(self, place: Path | HubDataset) -> None:
        self._name = _name(place)
        with _reading(place):
            self._batches = list(_mapped_batches(place))
        self._starts = list(accumulate(map(len, self._batches), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def origin(self, index: int) -> Origin:
        return Origin(self._name, index + 1)

    def row(self, index: int) -> object:
        batch = bisect_right(self._starts, index) - 1
        return _row(self._batches[batch], index - self._starts[batch])

    def sizes(self) -> Iterator[int]:
        """Gives each row the mean size of its record batch."""
        for batch in filter(len, self._batches):
            yield from repeat(1 + batch.nbytes // len(batch), len(batch))

    def digests(self) -> Iterator[int]:
        """Hashes each row. Rows too large to compare quickly, as those with photos are, count as distinct."""
        first = 0
        for batch in self._batches:
            if batch.nbytes > _COMPARED_ROW_BYTES * len(batch):
                yield from (
                    xxh3_64_intdigest(ascii((self._name, first + n)).encode()) for n in range(len(batch))
                )
            else:
                for start in range(0, len(batch), _STREAMED_ROWS):
                    with _reading(self._name):
                        rows = batch.slice(start, _STREAMED_ROWS).to_pylist()
                    yield from (xxh3_64_intdigest(repr(row).encode()) for row in rows)
            first += len(batch)


def cached_files(hub: HubDataset) -> list[Path]:
    """The Arrow files in which the datasets library holds a hub dataset."""
    with _reading(hub):
        return [Path(file["filename"]) for file in _load(hub, streaming=False).cache_files]


def stream_table(place: Path | HubDataset) -> Iterator[tuple[Origin, object]]:
    name, numbers = _name(place), count(1)
    with _reading(place):
        for batch in _streamed_batches(place):
            for index in range(len(batch)):
                try:
                    row = _row(batch, index)
                except TigonError as error:
                    row = error
                yield Origin(name, next(numbers)), row


def _row(batch: Any, index: int) -> object:
    row = batch.slice(index, 1)
    if row.nbytes > MAX_ROW_BYTES:
        raise TigonError(
            f"the row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB. Move its media into files."
        )
    try:
        return row.to_pylist()[0]
    except (pa.ArrowException, OverflowError, ValueError) as error:
        raise TigonError(f"the row cannot be read ({error}).") from error


def _mapped_batches(place: Path | HubDataset) -> Iterable[Any]:
    if isinstance(place, HubDataset):
        dataset = _load(place, streaming=False)
    elif place.suffix.lower() == ".arrow":
        return _arrow_batches(place)
    elif next(iter(_streamed_batches(place)), None) is None:
        return []
    else:
        from datasets import Dataset

        # Parquet is compressed in large groups, too slow for shuffled reads. This unpacks it once into the
        # library's cache, which processes and later runs share.
        dataset = Dataset.from_parquet(glob.escape(str(place.absolute())))
    return list(dataset.data.table.to_batches())


def _streamed_batches(place: Path | HubDataset) -> Iterable[Any]:
    if isinstance(place, HubDataset):
        yield from _load(place, streaming=True).with_format("arrow").iter(_STREAMED_ROWS)
    elif place.suffix.lower() == ".arrow":
        yield from _arrow_batches(place)
    else:
        from pyarrow.parquet import ParquetFile

        with ParquetFile(place, buffer_size=2**20, pre_buffer=False) as file:
            yield from file.iter_batches(_STREAMED_ROWS, use_threads=False)


def _arrow_batches(path: Path) -> Iterator[Any]:
    """Arrow has a file form and a stream form. `datasets` writes the second."""
    mapped = pa.memory_map(str(path))
    is_file_form = mapped.read(6) == b"ARROW1"
    mapped.seek(0)
    if is_file_form:
        reader = pa.ipc.open_file(mapped)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    else:
        yield from pa.ipc.open_stream(mapped)


def _load(hub: HubDataset, *, streaming: bool) -> Any:
    from datasets import load_dataset

    return load_dataset(
        hub.name,
        name=hub.subset,
        data_dir=hub.folder,
        split=hub.split,
        streaming=streaming,
        trust_remote_code=False,
    )


def _name(place: Path | HubDataset) -> Path:
    return Path(place.name) if isinstance(place, HubDataset) else place


@contextmanager
def _reading(place: Path | HubDataset) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # `datasets` lets the errors of its readers and its HTTP client through.
        cause = str(error.__cause__ or error).strip().partition("\n")[0] or type(error).__name__
        advice = (
            "Check its name, subset and split, and the connection; a gated dataset needs `hf auth login`."
            if isinstance(place, HubDataset)
            else "Check that the file is whole and of the kind that its suffix says."
        )
        raise TigonError(f"Cannot read the dataset {_name(place)} ({cause}). {advice}") from error
