"""Where a row's images and videos are: in files, in the row itself, or, if allowed, behind a URL."""

import base64
import io
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, wraps
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, TypeVar
from urllib.parse import unquote

from tigon.data.media.downloads import download, without_secrets
from tigon.errors import TigonError

Source = Path | bytes
Header = TypeVar("Header")

_CACHED_HEADERS = 4096
_URL = re.compile(r"([a-z][a-z0-9+.-]+)://", re.IGNORECASE)
_WINDOWS_DRIVE = re.compile(r"/?([a-z]:[/\\].*)", re.IGNORECASE)  # A file: URI puts a slash before it.
# ms-swift takes base64 with no header. JPEG, PNG, GIF, RIFF, TIFF, MP4 and Matroska files begin like this.
_BARE_BASE64 = re.compile(r"(/9j/|iVBORw0KGg|R0lGOD|UklGR|SUkqA|TU0AK|AAAA..Z0eX|GkXfo)[A-Za-z0-9+/=\s]{40,}")


@dataclass(frozen=True)
class MediaKind:
    """Finds and opens either images or videos, and names that kind in errors."""

    noun: str
    max_bytes: int

    def find(self, item: str | bytes, folders: Sequence[Path], allow_urls: bool) -> Source:
        if isinstance(item, bytes):
            return item
        if item[:5].lower() == "data:":
            return self._unpack(item)
        if _BARE_BASE64.fullmatch(item):
            return self._unpack(f"data:;base64,{item}")
        if not (url := _URL.match(item.lstrip())):
            return self._find_file([item], folders or [Path()])
        scheme, address = url[1].lower(), item.strip()
        if scheme == "file":
            name = address[url.end() :]
            return self._find_file([name, unquote(name)], folders or [Path()])
        is_http = scheme in ("http", "https")
        if is_http and allow_urls:
            return download(address, self.noun)
        raise TigonError(
            f"the {self.noun} {without_secrets(address)!r} is a URL. Save it as a file and give its path"
            + (", or set allow_urls: true." if is_http else ". Only http and https can be downloaded.")
        )

    def _find_file(self, spellings: Sequence[str], folders: Sequence[Path]) -> Path:
        name = spellings[0]
        try:
            for spelling in spellings:
                for path in _candidates(spelling, folders):
                    if path.is_file():
                        return path
        except OSError as error:
            raise TigonError(f"the {self.noun} {name[:200]!r} cannot be read: {error.strerror}.") from error
        if Path(name).is_absolute() and not _WINDOWS_DRIVE.match(name):
            raise TigonError(f"the {self.noun} {name[:200]!r} does not exist.")
        searched = ", ".join(dict.fromkeys(str(folder.resolve()) for folder in folders))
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


def _candidates(name: str, folders: Sequence[Path]) -> Iterator[Path]:
    """The places where a path may point, with its literal meaning first."""
    yield from (folder / name for folder in folders)
    if name.startswith("~/"):
        yield Path(name).expanduser()
    on_drive = _WINDOWS_DRIVE.match(name)
    if not on_drive and "\\" not in name:
        return
    windows = PureWindowsPath(on_drive[1] if on_drive else name)
    if not windows.anchor or (name.startswith("/") and not on_drive):
        yield from (folder / windows.as_posix() for folder in folders)
        return
    # The start of an absolute Windows path names another machine's folders, so its longest tail is sought.
    for first in range(1, len(windows.parts)):
        tail = Path(*windows.parts[first:])
        yield from (folder / tail for folder in folders)
        # Where the file's own folder exists without it, a shorter tail would name a different file.
        folders = [folder for folder in folders if not (folder / tail.parent).is_dir()]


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
