"""Rows that a Python program passes in: a list, an iterable or a `datasets` object, perhaps with PIL images.

Each row is turned into the plain values that a file's row has, so every format reads it in the same way.
"""

import io
import os
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from xxhash import xxh3_64

from tigon.errors import TigonError
from tigon.runtime import heartbeat
from tigon.runtime.files import Origin

_PNG_MODES = ("1", "L", "LA", "I;16", "P", "RGB", "RGBA")
_ROWS_PER_BATCH = 64
# Pillow reads a file when its pixels are first used, which two threads must not do at once.
_LOADING = threading.Lock()


class PythonRows:
    """Gives a dataset's rows by index or, if `streaming`, front to back."""

    def __init__(self, name: str, rows: Any, *, streaming: bool) -> None:
        _check_kind(name, rows, streaming=streaming)
        self._name, self._is_arrow = Path(name), _holds_arrow(rows)
        self._rows = rows.with_format("arrow") if self._is_arrow else rows
        if not (streaming or _has_index(rows)):
            self._rows, self._is_arrow = list(self._stored_rows()), False

    def __len__(self) -> int:
        return len(self._rows)

    def origin(self, index: int) -> Origin:
        return Origin(self._name, index + 1)

    def row(self, index: int) -> object:
        row = self._rows[index]
        return row.to_pylist()[0] if self._is_arrow else _plain(row)

    def stream(self) -> Iterator[tuple[Origin, object]]:
        """Yields the rows in order. One that cannot be read is yielded as its error."""
        for index, stored in enumerate(self._stored_rows()):
            try:
                row = _plain(stored)
            except TigonError as error:
                row = error
            yield self.origin(index), row

    def sizes(self) -> Iterable[int]:
        return repeat(1, len(self))

    def digests(self) -> Sequence[int]:
        """Hashes each row. Rows that the user's code makes may vary, so each counts as distinct."""
        return self._digests

    def fingerprint(self) -> bytes:
        """Returns all the rows' digests. A stream has none, and its rows are checked as they go by."""
        return np.array(self._digests if _has_index(self._rows) else (), np.uint64).tobytes()

    @cached_property
    def _digests(self) -> Sequence[int]:
        if not (self._is_arrow or isinstance(self._rows, list | tuple)):
            return range(len(self))
        return [_digest(row) for row in self._stored_rows()]

    def _stored_rows(self) -> Iterator[object]:
        if self._is_arrow:
            return (row for batch in self._rows.iter(_ROWS_PER_BATCH) for row in batch.to_pylist())
        return map(self._rows.__getitem__, range(len(self))) if _has_index(self._rows) else iter(self._rows)


def _check_kind(name: str, rows: object, *, streaming: bool) -> None:
    if isinstance(rows, str | os.PathLike):
        raise TigonError(
            f"{name} is a name, and not rows. Give it in the config, as dataset or eval_dataset."
        )
    # These have a length and an index too, but of their columns or splits.
    is_table = isinstance(rows, Mapping) or hasattr(type(rows), "columns")
    if is_table or not (isinstance(rows, Iterable) or _has_index(rows)):
        raise TigonError(
            f"{name} is a {type(rows).__name__}, but must hold rows. Pass a list of dicts, an iterable of "
            "them, or one split of a `datasets` object."
        )
    if streaming and isinstance(rows, Iterator):
        raise TigonError(
            f"{name} can be read only once, but a stream is checked before it is trained on. Wrap its "
            "function with datasets.IterableDataset.from_generator, or set streaming: false."
        )


def _has_index(rows: object) -> bool:
    """torch's IterableDataset inherits an index that only raises, and may have a length."""
    is_stream = any(base.__name__ == "IterableDataset" for base in type(rows).__mro__)
    return isinstance(rows, Sized) and hasattr(rows, "__getitem__") and not is_stream


def _holds_arrow(rows: Any) -> bool:
    """Whether the rows can be taken as `datasets` stores them, which leaves their media undecoded."""
    if not (datasets := sys.modules.get("datasets")):
        return False
    if isinstance(rows, datasets.Dataset):
        return rows.format["type"] != "custom" and set(rows.format["columns"]) == set(rows.column_names)
    return isinstance(rows, datasets.IterableDataset) and rows.features is not None


def _plain(value: Any) -> object:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Image.Image):
        return _unread_file(value) or _encoded(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _unread_file(image: Any) -> str | None:
    """Returns the file of an image that was only opened, and so cannot have been edited."""
    is_unread = getattr(image, "tile", None) and getattr(image, "filename", None) and not image.tell()
    return str(Path(os.fsdecode(image.filename)).absolute()) if is_unread else None


def _encoded(image: Image.Image) -> bytes:
    """Stores an image without loss or compression, with its colour profile and its orientation."""
    copy, file = _loaded_copy(image), io.BytesIO()
    try:
        if copy.mode in _PNG_MODES:
            copy.save(file, "PNG", compress_level=0, exif=copy.info.get("exif", b""))
        else:
            copy.save(file, "TIFF", compression="raw", exif=copy.getexif())
    except (OSError, ValueError) as error:
        raise TigonError(f"a PIL image in mode {image.mode} cannot be used ({error}).") from error
    return file.getvalue()


def _loaded_copy(image: Image.Image) -> Image.Image:
    try:
        with _LOADING:
            return image.copy()
    except Exception as error:  # Each of Pillow's decoders fails in its own way, as does a closed image.
        raise TigonError(f"a PIL image cannot be read ({error!r}).") from error


def _digest(row: object) -> int:
    digest = xxh3_64()
    for piece in _pieces(row):
        digest.update(piece)
    heartbeat.beat()
    return digest.intdigest()


def _pieces(value: Any) -> Iterator[bytes]:
    """Yields a value's content, without encoding its images or spelling out its bytes."""
    if isinstance(value, Mapping | list | tuple):
        yield b"[%d" % len(value)
        for item in value.items() if isinstance(value, Mapping) else value:
            yield from _pieces(item)
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, Image.Image) and not _unread_file(value):
        yield ascii((value.mode, value.size)).encode()
        with suppress(TigonError):  # The row is reported as bad when it is read.
            yield _loaded_copy(value).tobytes()
    elif isinstance(plain := _plain(value), str | int | float | list):
        yield ascii(plain).encode()
