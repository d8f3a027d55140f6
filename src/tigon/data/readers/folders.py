"""Which files of a folder hold a dataset's rows, and to which split each belongs."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tigon.errors import TigonError
from tigon.runtime.files import CACHE_DESCRIPTION, format_suffix, read_json_object

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
TEXT_SUFFIXES = (".txt",)
TABLE_SUFFIXES = (".parquet", ".arrow")
_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *TABLE_SUFFIXES, *TEXT_SUFFIXES)

# The words by which the datasets library tells splits apart. Digits and punctuation may surround them.
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_WORD_BREAK = re.compile(r"[-._ 0-9]+")
_DESCRIPTIONS = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
# A folder with one of these is a model, a run's output or a token cache, whose JSON files are not rows.
_NOT_DATA = {
    "config.json",
    "adapter_config.json",
    "tigon_config.yaml",
    "trainer_state.json",
    CACHE_DESCRIPTION,
}
_NAMED_FILES = 5


@dataclass(frozen=True)
class Listing:
    """The files of one split of a dataset."""

    files: tuple[Path, ...]
    notes: tuple[str, ...] = ()  # They tell the user what was read and what was left.


def list_files(path: Path, splits: Sequence[str] = ("train",)) -> Listing:
    """The file itself, or the folder's files of the first of `splits` that it has.

    Files whose names show no split are for training, or for any split where no name shows one.
    """
    if not path.exists():
        raise TigonError(f"{path} does not exist.")
    if not path.is_dir():
        if not _is_data(path):
            raise TigonError(f"{path} is of no kind that can be read: {', '.join(_SUFFIXES)}. Convert it.")
        return Listing((path,))
    found = list(_walk(path))
    readable = [file for file in found if _is_data(file)]
    if not readable:
        raise TigonError(f"the folder {path} holds no data file ({', '.join(_SUFFIXES)}).")
    # Text beside other kinds is a note about them.
    readable = [file for file in readable if format_suffix(file) not in TEXT_SUFFIXES] or readable

    named = {file: _split_of(file.relative_to(path)) for file in readable}
    by_split: dict[str, list[Path]] = {}
    for file, split in named.items():
        by_split.setdefault(split or ("train" if any(named.values()) else splits[0]), []).append(file)
    if (chosen := next((split for split in splits if split in by_split), None)) is None:
        raise TigonError(
            f"the folder {path} has no {' or '.join(splits)} split, but only {' and '.join(by_split)}: "
            f"{_names(readable, path)}. To use such a file all the same, give its own path."
        )
    notes = [f"{path} gives {_names(by_split[chosen], path)}"]
    for split, files in by_split.items():
        if split != chosen:
            notes.append(f"{path} also has a {split} split, which is left out: {_names(files, path)}")
    if kinds := Counter(file.suffix.lower() or file.name for file in set(found).difference(readable)):
        counts = ", ".join(f"{count:,} {kind}" for kind, count in sorted(kinds.items())[: 2 * _NAMED_FILES])
        notes.append(f"{path} also has files that are not read as rows: {counts}")
    return Listing(tuple(by_split[chosen]), tuple(notes))


def holds_data(folder: Path) -> bool:
    return folder.is_dir() and any(map(_is_data, _walk(folder)))


def split_named(word: str) -> str | None:
    return next((split for split, words in _SPLIT_WORDS.items() if word.lower() in words), None)


def _is_data(file: Path) -> bool:
    suffix = format_suffix(file)
    return suffix in _SUFFIXES and (suffix not in TABLE_SUFFIXES or suffix == file.suffix.lower())


def _split_of(relative: Path) -> str | None:
    """The outermost name that shows a split decides, and one that also says "train" is for training."""
    for part in relative.parts:
        shown = set(map(split_named, _WORD_BREAK.split(part)))
        if split := next((split for split in _SPLIT_WORDS if split in shown), None):
            return split
    return None


def _walk(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """The files in and below a folder, by name. `parents` stops a link from leading in a circle."""
    try:
        with os.scandir(folder) as listing:
            # Archives made on macOS put a hidden binary `._name` beside each file, or in `__MACOSX`.
            entries = {entry.name: entry for entry in listing if not entry.name.startswith((".", "__MACOSX"))}
    except OSError as error:
        raise TigonError(f"Cannot read {folder}: {error.strerror}.") from error
    if folder.resolve() in parents or (parents and not _NOT_DATA.isdisjoint(entries)):
        return
    if "state.json" in entries and any(name.endswith(".arrow") for name in entries):
        # `Dataset.save_to_disk` lists its own files. Later calls of `map` leave their caches beside them.
        state: Any = read_json_object(folder / "state.json")
        yield from (folder / Path(file["filename"]).name for file in state.get("_data_files", ()))
        return
    for name in sorted(entries.keys() - _DESCRIPTIONS):
        if entries[name].is_dir():
            yield from _walk(folder / name, (*parents, folder.resolve()))
        else:
            yield folder / name


def _names(files: Sequence[Path], folder: Path) -> str:
    more = len(files) - _NAMED_FILES
    names = ", ".join(str(file.relative_to(folder)) for file in files[:_NAMED_FILES])
    return f"{names} and {more:,} more" if more > 0 else names
