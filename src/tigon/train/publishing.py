"""Changes to a folder that a kill or a power cut at any moment leaves either done or undone."""

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from tigon import pulse

# A model does not load without one of these, so they are the first to go and the last to arrive.
MODEL_ENTRANCES = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")

_DRAFT, _DISCARDED = ".saving", ".removing"
LEFTOVERS = (_DRAFT, _DISCARDED)
_WHOLE_MODEL = ".saved"
_STALE_LIST = ".replaces"


@contextmanager
def draft_in(parent: Path) -> Iterator[Path]:
    """An empty, hidden folder, which is gone afterwards: published or deleted."""
    parent.mkdir(parents=True, exist_ok=True)
    remove_leftovers(parent)
    (parent / _DRAFT).mkdir()
    try:
        yield parent / _DRAFT
    finally:
        shutil.rmtree(parent / _DRAFT, ignore_errors=True)


def publish_folder(draft: Path, target: Path) -> None:
    for path in (*draft.rglob("*"), draft):
        sync(path)
        pulse.beat()
    draft.rename(target)
    sync(target.parent)


def publish_model(draft: Path, stale: Iterable[str]) -> None:
    """Moves the draft's files into its parent, in place of the `stale` ones.

    Many files cannot move at once. The rename commits, and `complete_model` can always do the rest.
    """
    write_json(draft / _STALE_LIST, sorted(stale, key=lambda name: name not in MODEL_ENTRANCES))
    publish_folder(draft, draft.with_name(_WHOLE_MODEL))
    complete_model(draft.parent)


def complete_model(folder: Path) -> None:
    if not (whole := folder / _WHOLE_MODEL).is_dir():
        return
    if (stale_list := whole / _STALE_LIST).exists():
        for name in json.loads(stale_list.read_bytes()):
            (folder / Path(name).name).unlink(missing_ok=True)
        sync(folder)
        stale_list.unlink()
        sync(whole)
    for file in sorted(whole.iterdir(), key=lambda file: file.name in MODEL_ENTRANCES):
        file.replace(folder / file.name)
    sync(folder)
    whole.rmdir()


def remove_folder(folder: Path) -> None:
    """It loses its name first, so that nothing takes half a folder for a whole one."""
    if folder.is_symlink():
        folder.unlink()
    else:
        shutil.rmtree(folder.rename(folder.with_name(_DISCARDED)))


def remove_leftovers(parent: Path) -> None:
    for name in LEFTOVERS:
        if (parent / name).exists():
            shutil.rmtree(parent / name)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder, and have no need to.
            raise
    finally:
        os.close(descriptor)


def write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def write_text(path: Path, text: str) -> None:
    """Never half of it."""
    with draft_in(path.parent) as draft:
        (draft / path.name).write_text(text, encoding="utf-8")
        sync(draft / path.name)
        (draft / path.name).replace(path)
