"""From the names in `dataset` to files: entries of LLaMA-Factory's dataset_info.json, or plain paths."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path

from tigon.data.chats import AlpacaFormat, MessageFormat, RowFormat
from tigon.data.files import expand_home, read_json_object
from tigon.errors import TigonError

REGISTRY_NAME = "dataset_info.json"
_SUFFIXES = (".json", ".jsonl", ".ndjson")
_ENTRY_KEYS = ("file_name", "formatting", "columns", "tags")
# A row that uses one of these roles is refused when it is read, so naming them does no harm.
_TOOL_TAGS = ("observation_tag", "function_tag")


@dataclass(frozen=True)
class Source:
    name: str
    files: tuple[Path, ...]
    row_format: RowFormat | None  # None: each row's keys decide.
    media_folders: tuple[Path, ...]  # Where a relative image path is looked for, in order.


def find_sources(names: Sequence[str], dataset_dir: Path, media_dir: Path | None = None) -> list[Source]:
    registry_path = dataset_dir / REGISTRY_NAME
    registry = read_json_object(registry_path) if registry_path.is_file() else {}
    sources = []
    for name in names:
        if name in registry:
            try:
                file_name, row_format = _read_entry(registry[name])
                files = _data_files(dataset_dir / file_name)
            except TigonError as error:
                raise TigonError(f"{registry_path}, entry {name!r}: {error}") from error
            folders = (media_dir, dataset_dir, files[0].parent, Path())
        else:
            path = next((p for p in (expand_home(name), dataset_dir / name) if p.exists()), None)
            if path is None:
                raise TigonError(_unknown_dataset(name, registry, registry_path))
            files, row_format = _data_files(path), None
            folders = (media_dir, files[0].parent, dataset_dir, Path())
        sources.append(Source(name, files, row_format, tuple(dict.fromkeys(filter(None, folders)))))
    return sources


def _unknown_dataset(name: str, registry: Mapping[str, object], registry_path: Path) -> str:
    if not registry_path.is_file():
        return (
            f"dataset {name!r} is not a file, and there is no {registry_path} to look it up in. "
            f"Give the path of a JSON or JSONL file, or set dataset_dir to the folder with {REGISTRY_NAME}."
        )
    close = difflib.get_close_matches(name, registry, n=1)
    advice = f"Did you mean {close[0]!r}?" if close else "Register it there, or give a file's path."
    return f"dataset {name!r} is neither a file nor a name in {registry_path}. {advice}"


def _data_files(path: Path) -> tuple[Path, ...]:
    if path.is_dir():
        found = (p for p in path.iterdir() if p.suffix.lower() in _SUFFIXES and p.name != REGISTRY_NAME)
        # Archives made on macOS put a hidden binary `._name` beside each file.
        if files := tuple(sorted(p for p in found if not p.name.startswith("."))):
            return files
        raise TigonError(f"the folder {path} holds no JSON or JSONL file.")
    if not path.exists():
        raise TigonError(f"{path} does not exist.")
    if path.suffix.lower() not in _SUFFIXES:
        raise TigonError(f"{path} is not a .json or .jsonl file. Convert it; no other format is read yet.")
    return (path,)


def _read_entry(entry: object) -> tuple[str, RowFormat]:
    if not isinstance(entry, dict):
        raise TigonError('an entry must be an object, such as {"file_name": "chats.json"}.')
    if not isinstance(file_name := entry.get("file_name"), str):
        raise TigonError("there is no `file_name`. Only local files are read: download it and name the file.")
    for key, value in entry.items():
        if key not in _ENTRY_KEYS and value and (key, value) != ("split", "train"):
            raise TigonError(f"`{key}` is not supported yet; an entry can have {', '.join(_ENTRY_KEYS)}.")

    formatting = entry.get("formatting", "alpaca")
    if formatting not in ("alpaca", "sharegpt"):
        raise TigonError(f"formatting {formatting!r} is not supported yet. Use alpaca or sharegpt.")

    names = {**_names(entry, "columns"), **_names(entry, "tags")}
    known = [field.name for field in fields(MessageFormat if formatting == "sharegpt" else AlpacaFormat)]
    for key in names:
        if key not in known:
            raise TigonError(f"`{key}` is not supported in {formatting} data; these are: {', '.join(known)}.")
    if formatting == "sharegpt":
        return file_name, MessageFormat(**names)
    # As in LLaMA-Factory, a list of columns that leaves out `query` means that there is none.
    query = names.pop("query", None if "columns" in entry else AlpacaFormat.query)
    return file_name, AlpacaFormat(query=query, **names)


def _names(entry: Mapping[str, object], section: str) -> dict[str, str]:
    names = entry.get(section) or {}
    if not isinstance(names, dict) or not all(isinstance(name, str | None) for name in names.values()):
        raise TigonError(f"`{section}` must be an object whose values are strings.")
    return {key: name for key, name in names.items() if name is not None and key not in _TOOL_TAGS}
