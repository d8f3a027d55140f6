"""Atomic writes into a user's folder: the lock and the publishing routine that every command uses.

Files are written in a draft folder, whose name is never used again, and then published. A manifest records
each published file's digest, and only a file that still matches it is ever replaced or removed. A kill or a
power cut at any moment leaves a publication undone, or for the next holder of the lock to complete.
"""

import errno
import fcntl
import hashlib
import itertools
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from tigon.errors import TigonError
from tigon.runtime import heartbeat
from tigon.runtime.files import read_json_object

# A model does not load without one of these, so they are the first to go and the last to arrive.
MODEL_ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors")

_PREFIX = ".tigon-"
_JOURNAL = f"{_PREFIX}journal.json"
_BOOKKEEPING = re.compile(r"\.tigon-([a-z]+\.json|(.+-)?(lock|(draft|commit)-[0-9a-f]{16}))")
_LOG_DIGEST = "first-line:"
_WHOLE_DIGEST_BYTES, _SAMPLES, _SAMPLE_BYTES = 2**25, 256, 4096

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
        return {name: recorded[name] for name in wanted if _matches(self.folder, name, recorded[name])}

    def in_the_way(self, names: Collection[str], replaceable: Collection[str] = ()) -> list[Path]:
        """Returns what occupies any of these names and is neither this writer's nor `replaceable`."""
        return _occupied(self.folder, set(names) - self.owned(names).keys() - set(replaceable))

    def require_free(self, names: Collection[str], key: str, replaceable: Collection[str] = ()) -> None:
        """Refuses if anything is `in_the_way` of these names. `key` is the setting that the error names."""
        refuse_if_any(self.in_the_way(names, replaceable), key)

    def disown(self, names: Collection[str] = ()) -> None:
        """Writes the manifest without these files, which are the user's from then on."""
        self._record({name: digest for name, digest in self._recorded().items() if name not in names})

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
        files = _digests(draft, is_log=is_log)
        replaces = self.owned(files) | dict(stale or {})
        journal = {"writer": self._writer, "files": files, "replaces": replaces, "reserved": list(reserved)}
        write_json(draft / _JOURNAL, journal)
        _sync_tree(draft)
        if not self.manifest.exists():
            self.disown()
        commit = draft.rename(draft.with_name(_unique_name("commit")))
        sync(self.folder)
        return _complete(commit)

    def write(self, name: str, content: bytes, *, is_log: bool = False) -> Path:
        """Publishes one file and returns its path. A log stays this writer's as `append` extends it."""
        with draft_in(self.folder) as draft:
            (draft / name).write_bytes(content)
            return self.publish(draft, is_log=is_log) / name

    def append(self, name: str, content: bytes) -> None:
        """Appends to a log that this writer has published."""
        if not self.owned([name]):
            raise OSError(f"{self.folder / name} has been removed or replaced")
        with (self.folder / name).open("ab") as file:
            file.write(content)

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
        if not self.others():
            self.folder.rename(target)
            return
        owned = self.owned()
        target.mkdir()
        Publisher(target, self._writer)._record(owned)
        for name in sorted(owned, key=lambda name: (name != first, name not in MODEL_ENTRY_FILES)):
            _move(self.folder / name, target / name)
        self.manifest.unlink(missing_ok=True)
        _remove_empty_parents(self.folder, owned)

    def _recorded(self) -> dict[str, str]:
        if self.manifest.exists():
            return cast(dict[str, str], read_json_object(self.manifest).get("files", {}))
        found = (name for name in self._recognize(self.folder) if _is_plain_file(self.folder, name))
        return {name: _digest(self.folder / name) for name in found}

    def _record(self, files: Mapping[str, str]) -> None:
        with draft_in(self.folder) as draft:
            write_json(draft / self.manifest.name, {"files": dict(sorted(files.items()))})
            sync(draft / self.manifest.name)
            (draft / self.manifest.name).replace(self.manifest)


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
            file = None if path in _held_locks else _acquire(path)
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
            if found := re.fullmatch(re.escape(_PREFIX + scope) + "(draft|commit)-[0-9a-f]{16}", entry.name):
                if found[1] == "commit" and (entry / _JOURNAL).exists():
                    _complete(entry)
                else:
                    shutil.rmtree(entry, ignore_errors=True)
        yield


@contextmanager
def draft_in(parent: Path, scope: str = "") -> Iterator[Path]:
    """Yields an empty, hidden folder, which is gone afterwards: published or deleted.

    Its name is new, because an NFS client may go on resolving a name to the folder that once had it.
    """
    draft = parent / _unique_name(f"{scope}draft")
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def publish_folder(draft: Path, target: Path, writer: str) -> Path:
    """Renames the draft to `target`, or to a new name if that is taken. Returns the name that it got."""
    Publisher(draft, writer)._record(_digests(draft))
    _sync_tree(draft)
    if os.path.lexists(target):
        target = unused_folder(target.parent, "unpublished")
    draft.rename(target)
    sync(target.parent)
    return target


@contextmanager
def new_folder(target: Path, writer: str, key: str) -> Iterator[Path]:
    """Yields a draft that becomes `target` once it is complete. The target must be absent or empty."""
    target = target.resolve()  # A rename would not follow a link.
    scope = f"{target.name}-"
    with locked(target.parent, key, scope), draft_in(target.parent, scope) as draft:
        require_unused(target, key)
        yield draft
        _remove_if_empty([target])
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


def unused_folder(parent: Path, stem: str) -> Path:
    """Returns the first path of the form stem-N that does not exist."""
    return next(path for n in itertools.count(1) if not os.path.lexists(path := parent / f"{stem}-{n}"))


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


def write_json(path: Path, document: object) -> None:
    """Writes a document as indented JSON, and refuses NaN."""
    path.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def _complete(commit: Path) -> Path:
    """Carries out a committed draft's journal. It may be interrupted and called again."""
    folder, journal = commit.parent, json.loads((commit / _JOURNAL).read_bytes())
    files: dict[str, str] = journal["files"]
    moved = {n for n in files if not (commit / n).exists() and _matches(folder, n, files[n])}
    waiting = [name for name in files if _is_plain_file(commit, name)]
    stale = {n for n, digest in journal["replaces"].items() if n not in moved and _matches(folder, n, digest)}
    if waiting and _occupied(folder, {*waiting, *journal["reserved"]} - stale - moved):
        for name in moved:
            _move(folder / name, commit / name)
        kept = commit.rename(unused_folder(folder, "unpublished"))
        (kept / _JOURNAL).unlink()
        sync(folder)
        return kept
    for name in sorted(stale, key=lambda name: (name not in MODEL_ENTRY_FILES, name)):
        (folder / name).unlink()
    _remove_empty_parents(folder, stale)
    sync(folder)
    for name in sorted(waiting, key=lambda name: (name in MODEL_ENTRY_FILES, name)):
        _move(commit / name, folder / name)
    publisher = Publisher(folder, journal["writer"])
    publisher._record({n: d for n, d in publisher._recorded().items() if n not in stale} | files)
    sync(folder)
    (commit / _JOURNAL).unlink()
    shutil.rmtree(commit, ignore_errors=True)
    return folder


def _acquire(path: Path) -> IO[bytes] | None:
    """Returns the locked file, or None if another process holds it. The lock ends with the process."""
    while True:
        file = path.open("ab")
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # Any other means a file system without locks.
                file.close()
                return None
        with suppress(FileNotFoundError):  # The last holder may have removed the file since it was opened.
            if os.path.samestat(os.fstat(file.fileno()), path.stat()):
                return file
        file.close()


def _digest(path: Path, *, is_log: bool = False) -> str:
    """Identifies a file by its content, so that a folder may be copied. A large file is sampled."""
    size = path.stat().st_size
    heartbeat.beat()
    with path.open("rb") as file:
        if is_log:
            return _LOG_DIGEST + hashlib.sha256(file.readline(_WHOLE_DIGEST_BYTES)).hexdigest()
        if size <= _WHOLE_DIGEST_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()
        digest = hashlib.sha256(str(size).encode())
        for index in range(_SAMPLES):
            offset = (size - _SAMPLE_BYTES) * index // (_SAMPLES - 1)
            digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
        return digest.hexdigest()


def _digests(draft: Path, *, is_log: bool = False) -> dict[str, str]:
    files = filter(Path.is_file, sorted(draft.rglob("*")))
    return {str(path.relative_to(draft)): _digest(path, is_log=is_log) for path in files}


def _matches(folder: Path, name: str, digest: str) -> bool:
    if not _is_plain_file(folder, name):
        return False
    return _digest(folder / name, is_log=digest.startswith(_LOG_DIGEST)) == digest


def _is_plain_file(folder: Path, name: str) -> bool:
    """Rejects symlinks, which Tigon never makes, and names that lead outside the folder."""
    path = folder.resolve() / name
    return not Path(name).is_absolute() and path.is_file() and path.resolve() == path


def _occupied(folder: Path, names: Iterable[str]) -> list[Path]:
    """Returns the paths that exist, and whatever is not a folder where one of them needs a folder."""
    found = []
    for name in names:
        parents = (folder / parent for parent in Path(name).parents[:-1])
        found += [path for path in parents if path.is_symlink() or path.is_file()]
        found += [folder / name] if os.path.lexists(folder / name) else []
    return found


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    source.rename(target)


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


def _unique_name(kind: str) -> str:
    return f"{_PREFIX}{kind}-{secrets.token_hex(8)}"
