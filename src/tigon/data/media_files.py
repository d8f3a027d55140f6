"""Where a row's images and videos are: in files, in the row itself, or, if allowed, behind a URL."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, wraps
from pathlib import Path
from typing import BinaryIO, TypeVar

from tigon.errors import TigonError

Source = Path | bytes
Header = TypeVar("Header")

MAX_DOWNLOAD_BYTES = 256 * 2**20
_DOWNLOAD_TIMEOUT_SECONDS = 30
_CACHED_HEADERS = 4096


@dataclass(frozen=True)
class MediaKind:
    noun: str
    max_bytes: int

    def find(self, item: str | bytes, folders: Sequence[Path], allow_urls: bool) -> Source:
        if isinstance(item, bytes):
            return item
        scheme = item[:8].lower()
        if scheme.startswith("data:"):
            return self._unpack(item)
        if scheme.startswith(("http://", "https://")):
            if allow_urls:
                return self._download(item)
            raise TigonError(
                f"the {self.noun} {item[:200]!r} is a URL. Save it as a file and give its path, "
                "or set allow_urls: true."
            )
        name = item[len("file://") :] if scheme.startswith("file://") else item
        try:
            for folder in folders or [Path()]:
                if (path := folder / name).is_file():
                    return path
        except OSError as error:
            raise TigonError(f"the {self.noun} {name[:200]!r} cannot be read: {error.strerror}.") from error
        if Path(name).is_absolute():
            raise TigonError(f"the {self.noun} {name[:200]!r} does not exist.")
        searched = ", ".join(dict.fromkeys(str(folder.resolve()) for folder in folders or [Path()]))
        raise TigonError(
            f"the {self.noun} {name[:200]!r} is not in {searched}. Correct the path, or set media_dir."
        )

    def describe(self, source: Source) -> str:
        if isinstance(source, Path):
            return f"the {self.noun} {source}"
        return f"the {self.noun} given as {len(source):,} bytes"

    def open(self, source: Source) -> BinaryIO:
        try:
            size = source.stat().st_size if isinstance(source, Path) else len(source)
            if 0 < size <= self.max_bytes:
                return source.open("rb") if isinstance(source, Path) else io.BytesIO(source)
        except OSError as error:
            raise TigonError(f"{self.describe(source)} cannot be read: {error.strerror}.") from error
        if size == 0:
            raise TigonError(f"{self.describe(source)} is empty.")
        raise TigonError(
            f"{self.describe(source)} takes {size:,} bytes, more than the limit of {self.max_bytes:,}."
        )

    def _unpack(self, uri: str) -> bytes:
        header, _, payload = uri.partition(",")
        problem = f"the {self.noun} {uri[:40]!r}... is not a data: URI in valid base64."
        if not header.lower().endswith(";base64"):
            raise TigonError(problem)
        try:
            return base64.b64decode("".join(payload.split()), validate=True)
        except ValueError as error:
            raise TigonError(problem) from error

    def _download(self, url: str) -> bytes:
        from http.client import HTTPException
        from urllib.request import urlopen

        try:
            with urlopen(url, timeout=_DOWNLOAD_TIMEOUT_SECONDS) as response:
                content: bytes = response.read(MAX_DOWNLOAD_BYTES + 1)
        except (OSError, ValueError, HTTPException) as error:
            raise TigonError(f"the {self.noun} {url[:200]!r} cannot be fetched: {error}") from error
        if len(content) > MAX_DOWNLOAD_BYTES:
            raise TigonError(
                f"the {self.noun} {url[:200]!r} is over the download limit of {MAX_DOWNLOAD_BYTES:,} bytes. "
                "Save it as a file and give its path."
            )
        return content


IMAGES = MediaKind("image", 2**30)
VIDEOS = MediaKind("video", 16 * 2**30)


def cached_by_file(read: Callable[..., Header]) -> Callable[..., Header]:
    """Remembers `read(source, *settings)` for the latest files, until they change. Bytes are not held."""

    @lru_cache(_CACHED_HEADERS)
    def remembered(path: Path, _version: tuple[int, int], *settings: object) -> Header:
        return read(path, *settings)

    @wraps(read)
    def cached(source: Source, *settings: object) -> Header:
        if isinstance(source, bytes):
            return read(source, *settings)
        try:
            status = source.stat()
        except OSError:
            return read(source, *settings)  # It names the cause.
        return remembered(source, (status.st_mtime_ns, status.st_size), *settings)

    return cached
