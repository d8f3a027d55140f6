"""File operations that work on local disks, on NFS and on mounted object stores.

An object store takes a file from one writer, front to back and once, and may not rename or append. A client
of either kind of network storage may cache, for a while, that a name does not exist.
"""

import errno
import fcntl
import math
import os
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

from tigon.runtime import heartbeat

INCOMPLETE_FILE = ".tigon-incomplete.json"  # It marks a folder whose files are still arriving or leaving.
# Mounted object stores refuse what they cannot do with one of these. gcsfuse has a limit on the files that
# renaming a folder may move, and reports that as too many open files.
_UNSUPPORTED = (errno.EPERM, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV, errno.EINVAL, errno.EMFILE)
NAME_CACHE_SECONDS = 65.0  # By default, an NFS client trusts what it knows of a folder for up to a minute.
_POLL_SECONDS = 0.25
_COPY_BYTES = 2**23


def is_incomplete(folder: Path) -> bool:
    """Returns whether a folder's files have yet to arrive, or are being removed."""
    return (folder / INCOMPLETE_FILE).exists()


def free_bytes(folder: Path) -> float:
    """Returns the free space where a folder is, or would be created. An object store may report no size."""
    usage = shutil.disk_usage(next(path for path in (folder, *folder.resolve().parents) if path.exists()))
    return usage.free if usage.total else math.inf


def try_rename(source: Path, target: Path) -> bool:
    """Renames a file or a folder, and returns False if the file system cannot do that."""
    try:
        source.replace(target)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return False
    return True


def move(source: Path, target: Path) -> None:
    """Moves a file over `target`. Where that takes a copy, a kill may leave a partial one."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if not try_rename(source, target):
        target.unlink(missing_ok=True)
        copy(source, target)
        source.unlink()


def copy(source: Path, target: Path) -> None:
    """Copies a file to a new name, and flushes the copy to the disk."""
    target.parent.mkdir(parents=True, exist_ok=True)
    with source.open("rb") as original, target.open("xb") as file:
        while data := original.read(_COPY_BYTES):
            file.write(data)
            heartbeat.beat()
        file.flush()
        os.fsync(file.fileno())


def is_partial_copy(source: Path, target: Path) -> bool:
    """Returns whether `target` holds nothing but the beginning of `source`, or all of it."""
    with source.open("rb") as original, target.open("rb") as file:
        while data := file.read(_COPY_BYTES):
            if data != original.read(len(data)):
                return False
            heartbeat.beat()
    return True


def append(path: Path, content: bytes) -> None:
    """Appends to a small file. Where the file system cannot, the whole file is written again."""
    try:
        with path.open("ab") as file:
            file.write(content)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        content = path.read_bytes() + content
        path.unlink()
        path.write_bytes(content)


def sync(path: Path) -> None:
    """Flushes a file or a folder to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder, and have no need to.
            raise
    finally:
        os.close(descriptor)


def wait_for_files(paths: Iterable[Path]) -> None:
    """Waits until this node sees files that another has written, or raises once no cache can hide them."""
    missing, deadline = set(paths), time.monotonic() + NAME_CACHE_SECONDS
    while True:
        # Listing a folder makes a client ask the server, whereas looking a name up may cache its absence.
        for folder in {path.parent for path in missing}:
            with suppress(FileNotFoundError):
                missing -= set(folder.iterdir())
        if not missing:
            return
        if time.monotonic() > deadline:
            raise FileNotFoundError(errno.ENOENT, "This node does not see another's file", str(min(missing)))
        heartbeat.beat()
        time.sleep(_POLL_SECONDS)


def try_lock(path: Path) -> IO[bytes] | None:
    """Returns the locked file, or None if another process holds it. The lock ends with the process."""
    while True:
        with suppress(FileExistsError):  # An object store shows a new file only once it is closed.
            path.open("xb").close()
        file, lock = _open_for_locking(path)
        try:
            lock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Any other means a file system without locks.
                file.close()
                return None
        with suppress(FileNotFoundError):  # The last holder may have removed the file since it was opened.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()


def _open_for_locking(path: Path) -> tuple[IO[bytes], Callable[[IO[bytes], int], object]]:
    """Only a file that is open for writing takes the lock that NFS passes on to other nodes."""
    try:
        return path.open("ab"), fcntl.lockf
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        return path.open("rb"), fcntl.flock
