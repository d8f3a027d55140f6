"""A stand-in for a mounted object store, with the name cache of a network client. Each process is a node.

Under its root, a file is written once, by the process that creates it, front to back. Nothing can be renamed,
linked or appended to, there are no POSIX locks, and the size is unknown. An empty folder exists only for the
process that made it. For a while, a process goes on missing a name that it has not found or listed.
"""

import builtins
import errno
import fcntl
import io
import os
import shutil
import time
from pathlib import Path

import pytest

from tigon.checkpoint import model_files
from tigon.runtime import storage

_WRITES = os.O_WRONLY | os.O_RDWR


def mount(root, rank=None, patch=None, cache_seconds=0.5):
    """Makes `root` a stand-in store for this process. It also serves as a cluster's `before`."""
    _Store(Path(root), cache_seconds).install(patch or pytest.MonkeyPatch())


def in_small_files(root=None, rank=None, patch=None):
    """Splits a tiny model into files, so that every rank both sends and writes. Any `root` is mounted."""
    patch, split = patch or pytest.MonkeyPatch(), model_files.split_into_files
    patch.setattr(model_files, "split_into_files", lambda entries, stem, _: split(entries, stem, 2**18))
    if root:
        mount(root, patch=patch)


def impatient_in(parent, rank):
    """For `before`: each rank works in a folder of its own, and soon gives up on a name that it misses."""
    os.chdir(parent / str(rank))
    storage.NAME_CACHE_SECONDS = 0.5


def _error(number, path):
    return OSError(number, os.strerror(number), str(path))


class _Upload(io.FileIO):
    is_flushed = False

    def write(self, data):
        if self.is_flushed:
            raise _error(errno.EPERM, self.name)
        return super().write(data)

    def seek(self, offset, whence=os.SEEK_SET):
        if (offset, whence) not in ((0, os.SEEK_CUR), (self.tell(), os.SEEK_SET)):
            raise _error(errno.EINVAL, self.name)
        return self.tell()

    def truncate(self, size=None):
        raise _error(errno.EPERM, self.name)


class _Entries(list):
    """What `os.scandir` returns."""

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass


class _Store:
    def __init__(self, root, cache_seconds):
        self._root, self._seconds = root, cache_seconds
        self._made, self._missed, self._listed, self._uploads = {root}, {}, {}, {}
        self._listdir = os.listdir

    def install(self, patch):
        def on_paths(module, name, behaviour):
            real = getattr(module, name)

            def call(path=".", *arguments, **options):
                own = self._own_path(path, options.get("dir_fd"))
                return (
                    behaviour(real, own, *arguments, **options) if own else real(path, *arguments, **options)
                )

            patch.setattr(module, name, call)

        def refusing(number):
            def refuse(real, path, *arguments, **options):
                raise _error(number, path)

            return refuse

        for name in ("rename", "replace", "link", "symlink"):
            on_paths(os, name, refusing(errno.ENOSYS))
        for name in ("truncate", "chmod", "utime"):
            on_paths(os, name, refusing(errno.EPERM))
        on_paths(shutil, "disk_usage", lambda real, path: real(path)._replace(total=0, used=0, free=0))
        for module in (builtins, io):
            on_paths(module, "open", self._open)
        behaviours = {"stat": self._look_up, "lstat": self._look_up, "open": self._open_descriptor}
        behaviours |= {
            "listdir": self._list,
            "scandir": self._scan,
            "mkdir": self._mkdir,
            "unlink": self._unlink,
        }
        for name, behaviour in behaviours.items():
            on_paths(os, name, behaviour)
        for module, name, number in ((os, "pwrite", errno.EINVAL), (fcntl, "lockf", errno.ENOLCK)):
            patch.setattr(module, name, self._refusing_descriptors(getattr(module, name), number))
        fsync = os.fsync

        def finish_upload(descriptor):
            if upload := self._uploads.get(self._path_of(descriptor)):
                upload.is_flushed = True
            fsync(descriptor)

        patch.setattr(os, "fsync", finish_upload)

    def _own_path(self, path, dir_fd):
        if isinstance(path, str | Path) and dir_fd is None and self._root in Path(path).absolute().parents:
            return Path(path).absolute()
        return None

    def _path_of(self, file):
        return Path(f"/proc/self/fd/{file if isinstance(file, int) else file.fileno()}").readlink()

    def _refusing_descriptors(self, real, number):
        def call(file, *arguments):
            if self._root in self._path_of(file).parents:
                raise _error(number, file)
            return real(file, *arguments)

        return call

    def _is_hidden(self, path):
        now = time.monotonic()
        for each in (path, *path.parents):
            until, names = self._listed.get(each.parent, (0, ()))
            if each not in self._made and (
                now < self._missed.get(each, 0) or (now < until and each.name not in names)
            ):
                return True
        return False

    def _look_up(self, real, path, *arguments, **options):
        if self._is_hidden(path):
            raise _error(errno.ENOENT, path)
        try:
            return real(path, *arguments, **options)
        except FileNotFoundError:
            self._missed[path] = time.monotonic() + self._seconds
            raise

    def _list(self, real, path):
        names = self._look_up(real, path)
        if time.monotonic() >= self._listed.get(path, (0,))[0]:
            self._listed[path] = time.monotonic() + self._seconds, set(names)
        return [name for name in names if not self._is_hidden(path / name)]

    def _scan(self, real, path):
        visible = self._list(self._listdir, path)
        return _Entries(entry for entry in list(real(path)) if entry.name in visible)

    def _mkdir(self, real, path, *arguments, **options):
        self._made.add(path)
        self._made.update(path.parents)
        real(path, *arguments, **options)

    def _unlink(self, real, path, **options):
        if (upload := self._uploads.get(path)) and not upload.closed:
            raise _error(errno.EPERM, path)
        real(path)

    def _open_descriptor(self, real, path, flags, *arguments, **options):
        if flags & _WRITES:
            raise AssertionError(f"The stand-in cannot watch the writes to {path}.")
        return self._look_up(real, path, flags, *arguments, **options)

    def _open(self, real, path, mode="r", buffering=-1, encoding=None, *arguments, **options):
        if not set(mode) & set("wxa+"):
            return self._look_up(real, path, mode, buffering, encoding, *arguments, **options)
        if path.parent not in self._made and not self._listdir(path.parent):
            raise _error(errno.ENOENT, path)
        try:
            self._uploads[path] = _Upload(path, "x")
        except FileExistsError:
            raise _error(errno.EEXIST if "x" in mode else errno.EPERM, path) from None
        self._made.add(path)
        file = io.BufferedWriter(self._uploads[path])
        return file if "b" in mode else io.TextIOWrapper(file, encoding)
