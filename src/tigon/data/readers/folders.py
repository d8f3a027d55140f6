"""Which files of a folder hold a dataset's rows, and to which split each belongs."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tigon.errors import TigonError
from tigon.runtime.data_files import DATA_SUFFIXES, TEXT_SUFFIXES, is_data_file, walk_files
from tigon.runtime.files import format_suffix

# The words by which the datasets library tells splits apart. Digits and punctuation may surround them.
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "dev", "val"},
    "test": {"test", "testing", "eval", "evaluation"},
}
_WORD_BREAK = re.compile(r"[-._ 0-9]+")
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
        if not is_data_file(path):
            raise TigonError(
                f"{path} is of no kind that can be read: {', '.join(DATA_SUFFIXES)}. Convert it."
            )
        return Listing((path,))
    found = list(walk_files(path))
    readable = [file for file in found if is_data_file(file)]
    if not readable:
        raise TigonError(f"the folder {path} holds no data file ({', '.join(DATA_SUFFIXES)}).")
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


def split_named(word: str) -> str | None:
    return next((split for split, words in _SPLIT_WORDS.items() if word.lower() in words), None)


def _split_of(relative: Path) -> str | None:
    """The outermost name that shows a split decides, and one that also says "train" is for training."""
    for part in relative.parts:
        shown = set(map(split_named, _WORD_BREAK.split(part)))
        if split := next((split for split in _SPLIT_WORDS if split in shown), None):
            return split
    return None


def _names(files: Sequence[Path], folder: Path) -> str:
    more = len(files) - _NAMED_FILES
    names = ", ".join(str(file.relative_to(folder)) for file in files[:_NAMED_FILES])
    return f"{names} and {more:,} more" if more > 0 else names
