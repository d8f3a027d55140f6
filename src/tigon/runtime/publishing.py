"""Atomic writes into a user's folder: the lock and the publishing routine that every command uses.

Files are written in a draft folder, whose name is never used again, and then published. A manifest records
each published file's digest, and only a file that still matches it is ever replaced or removed. A kill or a
power cut at any moment leaves a publication undone, or for the next holder of the lock to complete.

No guarantee rests on a rename, which object stores lack or do file by file. Files are committed by writing a
journal in their draft, and a whole folder by removing the mark that says it is incomplete.
"""

import itertools
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, cast

from tigon.errors import TigonError
from tigon.runtime import heartbeat, storage
from tigon.runtime.digests import digests_of, is_plain_file, unchanged
from tigon.runtime.files import read_json_object
from tigon.runtime.storage import INCOMPLETE_FILE, sync

# A model does not load without one of these, so they are the first to go and the last to arrive.
MODEL_ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")

_PREFIX = ".tigon-"
_JOURNAL = f"{_PREFIX}journal.json"
_BOOKKEEPING = re.compile(r"\.tigon-([a-z]+\.json|(.+-)?(lock|draft-[0-9a-f]{16}))")

# A POSIX lock does not exclude its own process, and is lost when that closes any descriptor of the file.
_held_locks: set[Path] = set()


class Publisher:
    """The files that one kind of writer, such as "train" or "export", has published in a folder.

    It keeps no state in memory. Whoever calls a method that changes the folder must hold `locked(folder)`.
    `recognize` names the writer's files in a folder that has no manifest.
    """

    def __init__(
        self, folder: Path, writer: str, recognize: Callable[[Path], Iterable[str]] = lambda _: ()
    ) -> None:
        self.folder, self._writer, self._recognize = folder, writer, recognize
        self.manifest = folder / f"{_PREFIX}{writer}.json"

    def owned(self, names: Iterable[str] | None = None) -> dict[str, str]:
        """Returns the digests of this writer's files, or of those among `names`, that are unchanged."""
        recorded = self._recorded()
        wanted = recorded.keys() if names is None else recorded.keys() & set(names)
        return unchanged(self.folder, {name: recorded[name] for name in wanted})

    def in_the_way(self, names: Collection[str], replaceable: Collection[str] = ()) -> list[Path]:
        """Returns what occupies any of these names and is neither this writer's nor `replaceable`."""
        return _occupied(self.folder, set(names) - self.owned(names).keys() - set(replaceable))

    def require_free(self, names: Collection[str], key: str, replaceable: Collection[str] = ()) -> None:
        """Refuses if anything is `in_the_way` of these names. `key` is the setting that the error names."""
        refuse_if_any(self.in_the_way(names, replaceable), key)

    def disown(self, names: Collection[str] = ()) -> None:
        """Writes the manifest without these files, which are the user's from then on."""
        with draft_in(self.folder) as draft:
            self._commit(draft, files={}, replaces={}, reserved=[], disowned=list(names))

    def publish(
        self,
        draft: Path,
        stale: Mapping[str, str] | None = None,
        reserved: Collection[str] = (),
        *,
        is_log: bool = False,
    ) -> Path:
        """Moves the draft's files into the folder, and removes the `stale` ones, as `owned` gives them.

        If someone else's file has one of their names or a `reserved` one, the folder stays as it is and the
        draft is kept as a new subfolder. Returns the folder that holds the draft's files.
        """
        files = digests_of(draft, _files_in(draft), is_log=is_log)
        replaces = self.owned(files) | dict(stale or {})
        return self._commit(draft, files=files, replaces=replaces, reserved=list(reserved), disowned=[])

    def write(self, name: str, content: bytes, *, is_log: bool = False) -> Path:
        """Publishes one file and returns its path. A log stays this writer's as `append` extends it."""
        with draft_in(self.folder) as draft:
            (draft / name).write_bytes(content)
            return self.publish(draft, is_log=is_log) / name

    def append(self, name: str, content: bytes) -> None:
        """Appends to a log that this writer has published."""
        if not self.owned([name]):
            raise OSError(f"{self.folder / name} has been removed or replaced")
        storage.append(self.folder / name, content)

    def remove(self, names: Iterable[str]) -> None:
        """Deletes those of the named files that are this writer's and unchanged."""
        for name in (removed := self.owned(names)):
            (self.folder / name).unlink()
        if removed:
            self.disown(removed)

    def others(self) -> list[Path]:
        """Returns everything in the folder, at any depth, that this writer did not put there."""
        own = {self.folder / part for name in map(Path, self.owned()) for part in (name, *name.parents)}
        return sorted(set(self.folder.rglob("*")) - own - {self.manifest})

    def move_to(self, target: Path, first: str) -> None:
        """Moves this writer's files to a new folder, and leaves any others where they are.

        The file `first` moves first. It must be one without which nobody takes the folder for a complete one.
        """
        if self.others():
            files = self._files_and_manifest()
            for name in _in_leaving_order(files, first):
                storage.move(self.folder / name, target / name)
            _remove_empty_parents(self.folder, files)
        elif not storage.try_rename(self.folder, target):
            _copy_folder(self.folder, target, _files_in(self.folder))
            self.discard(first)

    def discard(self, first: str) -> None:
        """Deletes this writer's files, beginning with `first`, and then the folder if that empties it."""
        files = self._files_and_manifest()
        _mark_incomplete(self.folder, files)
        _remove_marked(self.folder, _in_leaving_order(files, first))
        _remove_if_empty([self.folder])

    def _files_and_manifest(self) -> dict[str, str]:
        return self.owned() | digests_of(self.folder, [self.manifest.name] * self.manifest.exists())

    def _recorded(self) -> dict[str, str]:
        if self.manifest.exists():
            return cast(dict[str, str], read_json_object(self.manifest).get("files", {}))
        found = (name for name in self._recognize(self.folder) if is_plain_file(self.folder, name))
        return digests_of(self.folder, found)

    def _commit(self, draft: Path, **changes: object) -> Path:
        _sync_tree(draft)
        _write_synced(draft / _JOURNAL, {"writer": self._writer, "recorded": self._recorded(), **changes})
        sync(self.folder)
        return _complete(draft)


@contextmanager
def locked(folder: Path, key: str, scope: str = "") -> Iterator[None]:
    """Keeps other writers out of the folder, and finishes what a killed one left in it.

    `key` is the setting that errors name. A lock with a `scope` covers only the drafts of that scope.
    Folders that were made for the lock are removed again if they stay empty.
    """
    made = list(itertools.takewhile(lambda path: not os.path.lexists(path), (folder, *folder.parents)))
    path = folder.resolve() / f"{_PREFIX}{scope}lock"
    with ExitStack() as stack:
        stack.callback(_remove_if_empty, made)
        try:
            folder.mkdir(parents=True, exist_ok=True)
            file = None if path in _held_locks else storage.try_lock(path)
        except OSError as error:
            raise TigonError(
                f"{key}: cannot write to {folder} ({error.strerror}). Choose another folder."
            ) from error
        if not file:
            raise TigonError(
                f"{key}: another Tigon command is writing in {folder / scope.removesuffix('-')}. "
                "Wait for it, stop it, or choose another folder."
            )
        stack.enter_context(file)
        _held_locks.add(path)
        stack.callback(_held_locks.remove, path)
        stack.callback(path.unlink, missing_ok=True)
        for entry in sorted(folder.iterdir()):
            if re.fullmatch(re.escape(_PREFIX + scope) + "draft-[0-9a-f]{16}", entry.name):
                if _read_record(entry / _JOURNAL):
                    _complete(entry)
                else:
                    shutil.rmtree(entry, ignore_errors=True)
        yield


@contextmanager
def draft_in(parent: Path, scope: str = "") -> Iterator[Path]:
    """Yields an empty, hidden folder. Afterwards it is gone, unless it is committed and yet to be completed.

    Its name is new, because an NFS client may go on resolving a name to the folder that once had it.
    """
    draft = parent / f"{_PREFIX}{scope}draft-{secrets.token_hex(8)}"
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        if not _read_record(draft / _JOURNAL):
            shutil.rmtree(draft, ignore_errors=True)


@contextmanager
def draft_of_folder(target: Path, writer: str, names: Iterable[str]) -> Iterator[Path]:
    """Yields a draft in which to write the named files for `publish_folder`, which then copies nothing.

    Where folders cannot be renamed, the draft is the final folder itself, marked as incomplete.
    """
    if _renames_folders(target.parent):
        with draft_in(target.parent) as draft:
            yield draft
        return
    place = _vacant_place(target)
    try:
        _mark_incomplete(place, dict.fromkeys([*names, Publisher(place, writer).manifest.name]))
        yield place
    except (OSError, TigonError):
        # After any other failure, such as a rank's death, files may still arrive. So the mark stays then.
        with suppress(OSError):
            recover_folder(place)
        raise


def publish_folder(draft: Path, target: Path, writer: str) -> Path:
    """Makes the draft the folder `target`, or a new folder if that is taken. Returns the name that it got."""
    files, manifest = digests_of(draft, _files_in(draft)), Publisher(draft, writer).manifest
    write_json(manifest, {"files": files})
    _sync_tree(draft)
    if storage.is_incomplete(draft):
        _mark_complete(draft)
        return draft
    files |= digests_of(draft, [manifest.name])
    _move_draft(draft, place := _vacant_place(target), files)
    return place


def recover_folder(folder: Path) -> None:
    """Removes what a killed command has left of a folder that it was filling or emptying."""
    if storage.is_incomplete(folder):
        listed = _read_record(folder / INCOMPLETE_FILE) or {}
        intact = unchanged(folder, {name: digest for name, digest in listed.items() if digest})
        unfinished = [name for name, digest in listed.items() if not digest and is_plain_file(folder, name)]
        _remove_marked(folder, [] if intact == listed else [*intact, *unfinished], listed)
    _remove_if_empty([folder])


@contextmanager
def new_folder(target: Path, writer: str, key: str) -> Iterator[Path]:
    """Yields a draft that becomes `target` once it is complete. The target must be absent or empty."""
    target = target.resolve()  # A rename would not follow a link.
    scope = f"{target.name}-"
    with locked(target.parent, key, scope), draft_in(target.parent, scope) as draft:
        recover_folder(target)
        require_unused(target, key)
        yield draft
        require_published(publish_folder(draft, target, writer), target, key)


def require_unused(target: Path, key: str) -> None:
    """Refuses a target that is a file or a folder with files in it."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise TigonError(f"{key}: {target} is a file, or already holds files. Choose a new folder.")


def require_published(place: Path, target: Path, key: str) -> None:
    """Fails if a draft that was meant for `target` had to be kept in another `place`."""
    if place != target:
        raise TigonError(
            f"{key}: a file that Tigon did not write has appeared in {target}, and is in the way. It is "
            f"untouched, and the result is saved in {place} instead."
        )


def refuse_if_any(in_the_way: Collection[Path], key: str) -> None:
    """Refuses to go on if there are files that Tigon would have to replace but did not write."""
    if in_the_way:
        first, *others = sorted(in_the_way)
        more = f" (and {len(others)} more, such as {others[-1].name})" if others else ""
        raise TigonError(
            f"{key}: {first}{more} is in the way. No earlier run of this command is known to have written "
            "it, or it has changed since, so it is never replaced. Move or delete it, or choose another "
            "folder."
        )


def is_bookkeeping(path: Path) -> bool:
    """Returns whether the path is a lock, a manifest or a draft."""
    return bool(_BOOKKEEPING.fullmatch(path.name))


def is_vacant(path: Path) -> bool:
    """Returns whether nothing but an empty folder has this name."""
    return not os.path.lexists(path) or (path.is_dir() and not path.is_symlink() and not any(path.iterdir()))


def unused_folder(parent: Path, stem: str) -> Path:
    """Returns the first path of the form stem-N that does not exist."""
    return next(path for n in itertools.count(1) if not os.path.lexists(path := parent / f"{stem}-{n}"))


def write_json(path: Path, document: object) -> None:
    """Writes a document as indented JSON, and refuses NaN."""
    path.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def _complete(draft: Path) -> Path:
    """Carries out a committed draft's journal. It may be interrupted and called again."""
    folder, journal = draft.parent, json.loads((draft / _JOURNAL).read_bytes())
    files: dict[str, str] = journal["files"]
    waiting = [name for name in files if is_plain_file(draft, name)]
    moved = unchanged(folder, {name: digest for name, digest in files.items() if name not in waiting}).keys()
    stale = unchanged(folder, journal["replaces"]).keys() - moved
    taken = (name for name in waiting if name not in stale and is_plain_file(folder, name))
    stale |= {name for name in taken if storage.is_partial_copy(draft / name, folder / name)}
    if waiting and _occupied(folder, {*waiting, *journal["reserved"]} - stale - moved):
        for name in moved:
            storage.move(folder / name, draft / name)
        place = unused_folder(folder, "unpublished")
        _move_draft(draft, place, {name: files[name] for name in (*waiting, *moved)})
        (place / _JOURNAL).unlink(missing_ok=True)
    else:
        place = folder
        for name in _in_leaving_order(stale):
            (folder / name).unlink()
        _remove_empty_parents(folder, stale)
        sync(folder)
        for name in reversed(_in_leaving_order(waiting)):
            storage.move(draft / name, folder / name)
        _update_manifest(draft, journal)
    (draft / _JOURNAL).unlink(missing_ok=True)
    shutil.rmtree(draft, ignore_errors=True)
    return place


def _update_manifest(draft: Path, journal: Mapping[str, Any]) -> None:
    manifest = Publisher(draft.parent, journal["writer"]).manifest
    # The manifest is absent before the first publication, and a kill may have come while it was copied.
    recorded = (_read_record(manifest) or {"files": journal["recorded"]})["files"]
    dropped = {*journal["replaces"], *journal["disowned"]}
    files = {name: digest for name, digest in recorded.items() if name not in dropped} | journal["files"]
    (staged := draft / manifest.name).unlink(missing_ok=True)
    _write_synced(staged, {"files": dict(sorted(files.items()))})
    storage.move(staged, manifest)
    sync(draft.parent)


def _move_draft(draft: Path, target: Path, files: Mapping[str, str]) -> None:
    """Puts a draft's files in a new folder. The draft may remain."""
    (draft / INCOMPLETE_FILE).unlink(missing_ok=True)
    _mark_incomplete(draft, files)  # Some object stores rename a folder one file at a time.
    if storage.try_rename(draft, target):
        _mark_complete(target)
    else:
        _copy_folder(draft, target, files)


def _copy_folder(source: Path, target: Path, names: Collection[str]) -> None:
    _mark_incomplete(target, dict.fromkeys(names))
    for name in reversed(_in_leaving_order(names)):
        storage.copy(source / name, target / name)
    _mark_complete(target)


def _mark_incomplete(folder: Path, files: Mapping[str, str | None]) -> None:
    """Lists the files that `recover_folder` may remove, with a digest for each that is already written."""
    folder.mkdir(exist_ok=True)
    _write_synced(folder / INCOMPLETE_FILE, files)


def _mark_complete(folder: Path) -> None:
    (folder / INCOMPLETE_FILE).unlink()
    sync(folder)
    sync(folder.parent)


def _remove_marked(folder: Path, names: Collection[str], listed: Iterable[str] = ()) -> None:
    for name in names:
        (folder / name).unlink()
        heartbeat.beat()
    _remove_empty_parents(folder, {*names, *listed})
    _mark_complete(folder)


def _renames_folders(parent: Path) -> bool:
    """Tries whether a folder with a file in it can be renamed here."""
    with draft_in(parent) as scratch:
        (folder := scratch / "before").mkdir()
        (folder / "file").write_bytes(b"")
        return storage.try_rename(folder, scratch / "after")


def _vacant_place(target: Path) -> Path:
    return target if is_vacant(target) else unused_folder(target.parent, "unpublished")


def _in_leaving_order(names: Iterable[str], first: str = "") -> list[str]:
    """Orders files so that a folder stops passing for a complete one at once, and keeps its manifest last."""
    return sorted(names, key=lambda n: (n != first, n not in MODEL_ENTRY_FILES, n.startswith(_PREFIX), n))


def _files_in(draft: Path) -> list[str]:
    files = (path for path in sorted(draft.rglob("*")) if path.is_file() and path.name != INCOMPLETE_FILE)
    return [str(path.relative_to(draft)) for path in files]


def _write_synced(path: Path, record: object) -> None:
    write_json(path, record)
    sync(path)
    sync(path.parent)


def _read_record(path: Path) -> dict[str, Any] | None:
    """Reads a journal, a mark or a manifest. Returns None if it is absent, or if a kill has cut it short."""
    try:
        return cast(dict[str, Any], json.loads(path.read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None


def _occupied(folder: Path, names: Iterable[str]) -> list[Path]:
    """Returns the paths that exist, and whatever is not a folder where one of them needs a folder."""
    found = []
    for name in names:
        parents = (folder / parent for parent in Path(name).parents[:-1])
        found += [path for path in parents if path.is_symlink() or path.is_file()]
        found += [folder / name] if os.path.lexists(folder / name) else []
    return found


def _remove_empty_parents(folder: Path, names: Iterable[str]) -> None:
    _remove_if_empty(folder / parent for name in names for parent in Path(name).parents[:-1])


def _remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


def _sync_tree(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        sync(path)
        heartbeat.beat()
