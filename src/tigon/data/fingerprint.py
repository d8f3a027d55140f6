"""Fingerprints of a run's data, by which a resume and a token cache know that it has not changed."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path

from xxhash import xxh3_64, xxh3_64_hexdigest

from tigon.data.examples import Example
from tigon.data.media.encoder import files_of
from tigon.data.readers.rows import stored_files
from tigon.data.readers.sources import Source
from tigon.errors import TigonError
from tigon.runtime import heartbeat
from tigon.runtime.environment import cache_folder

_BLOCK_BYTES = 2**22
_REMEMBERED_FROM_BYTES = 2**26
# A stream may be far too large to read before training. Its rows are also checked as they go by.
_STREAM_BYTES = 2**32
_SAMPLE_BYTES = 2**14
_SAMPLES = 4


def fingerprint_files(sources: Sequence[Source], *, streaming: bool = False) -> str:
    """The fingerprint of the datasets' bytes and of how they are read, but not of their names or places."""
    files = [stored_files(source, streaming=streaming) for source in sources]
    is_sampled = streaming and sum(file.stat().st_size for own in files for file in own) > _STREAM_BYTES
    digest = xxh3_64()
    for source, own in zip(sources, files, strict=True):
        digest.update(repr((_declared(source), source.num_samples or source.percent)).encode())
        if source.rows is not None:
            digest.update(source.rows.fingerprint())
        for file in own:
            digest.update(_sampled_digest(file) if is_sampled else _whole_digest(file))
            heartbeat.beat()
    return digest.hexdigest()


def fingerprint_cache(folder: Path) -> str:
    """The fingerprint of the training rows in a token cache that does not record what it was made from."""
    files = sorted(folder.glob("train/*.arrow") if (folder / "train").is_dir() else folder.glob("*.arrow"))
    return xxh3_64_hexdigest(b"".join(map(_whole_digest, files)))


def fingerprint_media(examples: Iterable[Example]) -> str:
    """The fingerprint of the image and video files that the examples show, in their order."""
    digest, known = xxh3_64(), dict[Path, bytes]()
    for example in examples:
        for file in media_files(example):
            if isinstance(file, Path):  # Bytes came with their row, and so are part of its file.
                if file not in known:
                    known[file] = _sampled_digest(file)
                    heartbeat.beat()
                digest.update(known[file])
    return digest.hexdigest()


def media_files(example: Example) -> Iterator[Path | bytes]:
    return (file for source in (*example.images, *example.videos) for file in files_of(source))


def _declared(source: Source) -> list[object]:
    """What dataset_info.json says. Unset fields are left out, so that a new one changes no fingerprint."""
    if (form := source.row_format) is None:
        return []
    columns = sorted((role, name) for role, name in vars(form.columns).items() if name)
    return [columns, form.tags and list(filter(None, astuple(form.tags))), form.ranking]


def _whole_digest(path: Path) -> bytes:
    """A large file is read once. Its digest is remembered until the file system says that it changed."""
    status = path.stat()
    version = (path.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    record = cache_folder() / "fingerprints" / xxh3_64_hexdigest(ascii(version).encode())
    digest = xxh3_64()
    with suppress(OSError):
        if len(remembered := record.read_bytes()) == digest.digest_size:
            return remembered
    with path.open("rb", buffering=0) as file:
        while block := file.read(_BLOCK_BYTES):
            digest.update(block)
            heartbeat.beat()
    if status.st_size >= _REMEMBERED_FROM_BYTES:
        with suppress(OSError):  # Without a writable home folder, the file is read again next time.
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_bytes(digest.digest())
    return digest.digest()


def _sampled_digest(path: Path) -> bytes:
    """The digest of a file's size and of evenly spaced blocks, from its first to its last."""
    try:
        with path.open("rb", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            digest = xxh3_64(str(size).encode())
            for place in sorted(
                {max(0, size - _SAMPLE_BYTES) * n // (_SAMPLES - 1) for n in range(_SAMPLES)}
            ):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, place))
    except OSError as error:
        raise TigonError(f"Cannot read {path}: {error.strerror}.") from error
    return digest.digest()
