"""Kills at a chosen change to the file system, and snapshots of a folder."""

import itertools
import os
from contextlib import contextmanager, suppress

import pytest


class Killed(BaseException):
    pass


@contextmanager
def killed_at(fatal):
    """From the change of that number on, nothing is renamed, made or removed. Gives the failed changes."""
    calls, failed = itertools.count(), []

    def dying(function):
        def call(*arguments, **options):
            if next(calls) >= fatal:
                failed.append(function.__name__)
                raise Killed
            return function(*arguments, **options)

        return call

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in ("rename", "replace", "unlink", "rmdir", "mkdir"):
            patch.setattr(os, name, dying(getattr(os, name)))
        yield failed


def contents(folder, pattern="**/*"):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.glob(pattern) if p.is_file()}


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path
