"""Finds the files that can hold a dataset's rows."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tigon.errors import TigonError
from tigon.runtime.files import CACHE_DESCRIPTION, format_suffix, read_json_object

REGISTRY_NAME = "dataset_info.json"

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
CSV_SUFFIXES = (".csv", ".tsv")
TEXT_SUFFIXES = (".txt",)
TABLE_SUFFIXES = (".parquet", ".arrow")
DATA_SUFFIXES = (*JSON_SUFFIXES, *CSV_SUFFIXES, *TABLE_SUFFIXES, *TEXT_SUFFIXES)

_DESCRIPTIONS = (REGISTRY_NAME, "dataset_infos.json", "dataset_dict.json")
# A folder with one of these is a model, a run's output or a token cache, whose JSON files are not rows.
_NOT_DATA = {
    "config.json",
    "adapter_config.json",
    "tigon_config.yaml",
    "trainer_state.json",
    CACHE_DESCRIPTION,
}


def holds_data(folder: Path) -> bool:
    """Whether there is a data file in or below a folder."""
    return folder.is_dir() and any(map(is_data_file, walk_files(folder)))


def is_data_file(file: Path) -> bool:
    """Whether a file has a readable format. Parquet and Arrow files must not be compressed."""
    suffix = format_suffix(file)
    return suffix in DATA_SUFFIXES and (suffix not in TABLE_SUFFIXES or suffix == file.suffix.lower())


def walk_files(folder: Path, parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yields the files in and below a folder, sorted by name. `parents` guards against symlink cycles."""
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
            yield from walk_files(folder / name, (*parents, folder.resolve()))
        else:
            yield folder / name
