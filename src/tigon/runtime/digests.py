"""Identifies files by their content, so that Tigon knows its own even in a folder that has been copied."""

import hashlib
import os
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tigon.runtime import heartbeat

_LOG_DIGEST = "first-line:"
_WHOLE_DIGEST_BYTES, _SAMPLES, _SAMPLE_BYTES = 2**25, 256, 4096
_THREADS = 16  # On an object store, each sample is a request of its own.


def digests_of(folder: Path, names: Iterable[str], *, is_log: bool = False) -> dict[str, str]:
    """Returns the digest of each file. A large file is sampled, and a log is known by its first line."""
    paths, digest = {name: folder / name for name in names}, partial(_digest, is_log=is_log)
    if len(paths) <= 1:  # A log is checked at every step, which is not worth a thread.
        return {name: digest(path) for name, path in paths.items()}
    with ThreadPoolExecutor(_THREADS, thread_name_prefix="tigon-digest") as pool:
        return dict(zip(paths, pool.map(digest, paths.values()), strict=True))


def unchanged(folder: Path, recorded: Mapping[str, str]) -> dict[str, str]:
    """Returns those of the recorded digests that the folder's files still have."""
    present = {name for name in recorded if is_plain_file(folder, name)}
    logs = {name for name in present if recorded[name].startswith(_LOG_DIGEST)}
    found = digests_of(folder, present - logs) | digests_of(folder, logs, is_log=True)
    # A kill may leave a log empty where appending means writing it again.
    emptied = {name for name in logs if not (folder / name).stat().st_size}
    return {name: digest for name, digest in recorded.items() if found.get(name) == digest or name in emptied}


def is_plain_file(folder: Path, name: str) -> bool:
    """Rejects symlinks, which Tigon never makes, and names that lead outside the folder."""
    path = folder.resolve() / name
    return not Path(name).is_absolute() and path.is_file() and path.resolve() == path


def _digest(path: Path, is_log: bool) -> str:
    heartbeat.beat()
    with path.open("rb") as file:
        if is_log:
            return _LOG_DIGEST + hashlib.sha256(file.readline(_WHOLE_DIGEST_BYTES)).hexdigest()
        if (size := os.fstat(file.fileno()).st_size) <= _WHOLE_DIGEST_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256(str(size).encode())
        for index in range(_SAMPLES):
            offset = (size - _SAMPLE_BYTES) * index // (_SAMPLES - 1)
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
        return digest.hexdigest()
