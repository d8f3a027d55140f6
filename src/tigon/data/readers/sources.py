"""From the names in `dataset` to files or hub datasets: entries of dataset_info.json, or plain paths."""

import difflib
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from tigon.config.mock_data import MOCK, own_mock
from tigon.config.schema import TrainConfig
from tigon.data.formats.columns import SHAREGPT_TAGS, Columns, RowFormat, Tags
from tigon.data.formats.values import optional_text, wrong
from tigon.data.readers.folders import list_files, split_named
from tigon.errors import TigonError
from tigon.runtime.data_files import REGISTRY_NAME
from tigon.runtime.files import expand_home, read_json_object

if TYPE_CHECKING:
    from tigon.data.readers.python_rows import PythonRows

PYTHON_PREFIX = "python:"  # In a saved config, this begins the name of rows that came from Python.

_EVALUATION_SPLITS = ("validation", "test")
_HUB_ONLY = Path("ONLINE")  # As `dataset_dir`, it makes every name a hub dataset's.

_HUB_PREFIX = "hf::"
_PART = re.compile(r"(?P<name>.+)(#(?P<rows>[1-9][0-9]{0,8})|%(?P<percent>[1-9][0-9]{0,3}))")

_OTHER_HUB = "only the Hugging Face hub is read. Give `hf_hub_url`, or download it and give `file_name`"
_REFUSED_PLACES = {
    "ms_hub_url": _OTHER_HUB,
    "om_hub_url": _OTHER_HUB,
    "script_url": "a dataset's code is never run. Save its rows to a file and give `file_name`",
    "cloud_file_name": "cloud storage is not read. Download or mount the file and give `file_name`",
}
_ENTRY_KEYS = (
    *("file_name", "hf_hub_url", "subset", "split", "folder", "num_samples"),
    *("formatting", "ranking", "columns", "tags"),
    *_REFUSED_PLACES,
    "file_sha1",  # Of older releases, which only warned about it.
)
_DEFAULT_COLUMNS = {
    "alpaca": {"prompt": "instruction", "query": "input", "response": "output"},
    "sharegpt": {"messages": "conversations"},
    "openai": {"messages": "messages", "tools": "tools"},
}


@dataclass(frozen=True)
class HubDataset:
    """A split of a dataset on the Hugging Face hub."""

    name: str
    subset: str | None = None
    split: str = "train"
    folder: str | None = None


@dataclass(frozen=True)
class Source:
    """One dataset: where its rows and its media are, and how its rows are read."""

    name: str
    files: tuple[Path, ...]  # Empty for a hub dataset, and for rows from Python.
    row_format: RowFormat | None  # With None, each row's keys decide.
    media_folders: tuple[Path, ...]  # Where a relative path is looked for, in order.
    hub: HubDataset | None = None
    num_samples: int | None = None
    folder: Path | None = None  # The folder that was named, or that holds the file that was.
    notes: tuple[str, ...] = ()
    percent: int | None = None  # This stands in for `num_samples`, as a share of the rows.
    rows: "PythonRows | None" = None
    is_held_out: bool = False  # Whether these are evaluation rows from Python, which no name can find.

    def rows_to_draw(self, count: int) -> int | None:
        """Returns how many rows to draw from the dataset's `count`, or None to take each once, in order."""
        return max(1, count * self.percent // 100) if self.percent else self.num_samples

    def for_file(self, file: Path) -> "Source":
        """The source as one of its files sees it: a file in a subfolder has its own media beside it."""
        if self.folder is None or file.parent == self.folder:
            return self
        place = self.media_folders.index(self.folder)
        return replace(
            self, media_folders=(*self.media_folders[:place], file.parent, *self.media_folders[place:])
        )


def sources_of(config: TrainConfig) -> list[Source]:
    """Returns the sources of a config's training data, of which there are none if it reads a token cache."""
    return find_sources(() if config.reads_cache else config.dataset, config.dataset_dir, config.media_dir)


def evaluation_sources(config: TrainConfig, sources: Sequence[Source]) -> list[Source]:
    """Returns the sources of `eval_dataset`. Those that came from Python are among the run's `sources`."""
    names = () if config.reads_cache else config.eval_dataset or ()
    given = [source for source in sources if source.is_held_out]
    return given or find_sources(names, config.dataset_dir, config.media_dir, for_evaluation=True)


def python_source(name: str, rows: object, config: TrainConfig, *, is_held_out: bool) -> Source:
    """Wraps rows that a program has passed in. Evaluation rows are read whole, even beside a stream."""
    from tigon.data.readers.python_rows import PythonRows

    wrapped = PythonRows(name, rows, streaming=config.streaming and not is_held_out)
    folders = _folders(config.media_dir, Path(), config.dataset_dir)
    return Source(name, (), None, folders, rows=wrapped, is_held_out=is_held_out)


def find_sources(
    names: Sequence[str], dataset_dir: Path, media_dir: Path | None = None, *, for_evaluation: bool = False
) -> list[Source]:
    """Looks up each name in dataset_info.json, or else takes it for a path."""
    splits = _EVALUATION_SPLITS if for_evaluation else ("train",)
    if list(names) == [MOCK] and not own_mock(dataset_dir):
        return [Source(MOCK, (), None, ())]
    if dataset_dir == _HUB_ONLY:
        return [Source(name, (), None, _folders(media_dir), HubDataset(name)) for name in names]
    registry_path = dataset_dir / REGISTRY_NAME
    registry = read_json_object(registry_path) if registry_path.is_file() else {}
    sources = []
    for name in names:
        if name in registry:
            try:
                sources.append(_registered_source(name, registry[name], dataset_dir, media_dir, splits))
            except TigonError as error:
                raise TigonError(f"{registry_path}, entry {name!r}: {error}") from error
            continue
        path = next((p for p in (expand_home(name), dataset_dir / name) if p.exists()), None)
        if path is None and (part := _PART.fullmatch(name)):
            (whole,) = find_sources([part["name"]], dataset_dir, media_dir, for_evaluation=for_evaluation)
            rows, percent = (int(number) if number else None for number in part.group("rows", "percent"))
            sources.append(replace(whole, num_samples=rows, percent=percent))
            continue
        if path is None and name.startswith(_HUB_PREFIX):
            hub_name, _, subset = name.removeprefix(_HUB_PREFIX).partition(":")
            sources.append(Source(name, (), None, _folders(media_dir), HubDataset(hub_name, subset or None)))
            continue
        if path is None:
            raise TigonError(_unknown_dataset(name, registry, registry_path))
        listing, folder = list_files(path, splits), path if path.is_dir() else path.parent
        media_folders = _folders(media_dir, folder, dataset_dir)
        sources.append(Source(name, listing.files, None, media_folders, folder=folder, notes=listing.notes))
    return sources


def _folders(*folders: Path | None) -> tuple[Path, ...]:
    return tuple(dict.fromkeys(filter(None, (*folders, Path()))))


def _unknown_dataset(name: str, registry: Mapping[str, object], registry_path: Path) -> str:
    if name.startswith(PYTHON_PREFIX):
        return (
            f"dataset {name!r} stands for rows that a program passed to tigon.Trainer. Run that program, or "
            "name a data file in its place."
        )
    if not registry_path.is_file():
        return (
            f"dataset {name!r} is not a file, and there is no {registry_path} to look it up in. "
            f"Give the path of a data file, or set dataset_dir to the folder with {REGISTRY_NAME}."
        )
    close = difflib.get_close_matches(name, registry, n=1)
    advice = f"Did you mean {close[0]!r}?" if close else "Register it there, or give a file's path."
    return f"dataset {name!r} is neither a file nor a name in {registry_path}. {advice}"


def _registered_source(
    name: str, entry: object, dataset_dir: Path, media_dir: Path | None, splits: Sequence[str]
) -> Source:
    if not isinstance(entry, dict):
        raise TigonError('an entry must be an object, such as {"file_name": "chats.json"}.')
    _check_keys(entry, _ENTRY_KEYS, "an entry")
    count = entry.get("num_samples")
    if count is not None and (type(count) is not int or count < 1):
        raise wrong("`num_samples`", "a positive whole number", count)
    subset, folder = optional_text(entry, "subset") or None, optional_text(entry, "folder") or None
    split = optional_text(entry, "split") or "train"
    if hub_name := optional_text(entry, "hf_hub_url"):
        hub = HubDataset(hub_name, subset, split, folder)
        return Source(name, (), _row_format(entry), _folders(media_dir, dataset_dir), hub, count)

    for key, reason in _REFUSED_PLACES.items():
        if key in entry:
            raise TigonError(f"`{key}` is not supported: {reason}.")
    if not (file_name := optional_text(entry, "file_name")):
        raise TigonError("there is neither a `file_name` nor an `hf_hub_url`.")
    path = dataset_dir / expand_home(file_name)
    if path.is_dir() and (asked := split_named(optional_text(entry, "split"))):
        split, splits = "train", (asked,)
    for key, is_set in (("subset", subset), ("folder", folder), ("split", split != "train")):
        if is_set:
            raise TigonError(f"`{key}` selects from a hub dataset, but `file_name` is read whole. Remove it.")
    listing, home = list_files(path, splits), path if path.is_dir() else path.parent
    media_folders = _folders(media_dir, dataset_dir, home)
    return Source(name, listing.files, _row_format(entry), media_folders, None, count, home, listing.notes)


def _row_format(entry: Mapping[str, object]) -> RowFormat:
    formatting, ranking = entry.get("formatting", "alpaca"), entry.get("ranking") or False
    if not isinstance(formatting, str) or formatting not in _DEFAULT_COLUMNS:
        raise wrong("`formatting`", "alpaca, sharegpt or openai", formatting)
    if not isinstance(ranking, bool):
        raise wrong("`ranking`", "true or false", ranking)

    # As in LLaMA-Factory, whatever `columns` or `tags` leaves out is absent, and not at its default.
    columns = _names(entry, "columns", Columns) if "columns" in entry else dict(_DEFAULT_COLUMNS[formatting])
    if formatting == "alpaca":
        columns.pop("messages", None)
        if "prompt" not in columns and "query" in columns:
            columns["prompt"] = columns.pop("query")
    needed = ["prompt" if formatting == "alpaca" else "messages", *(("chosen", "rejected") * ranking)]
    _check_listed(columns, needed, "columns")

    tags = SHAREGPT_TAGS if formatting == "sharegpt" else None
    if "tags" in entry and formatting != "alpaca":
        names = _names(entry, "tags", Tags)
        _check_listed(names, ("role_tag", "content_tag", "user_tag", "assistant_tag"), "tags")
        tags = Tags(**names)
    return RowFormat(Columns(**columns), tags, ranking)


def _names(entry: Mapping[str, object], section: str, kind: type[Columns | Tags]) -> dict[str, str]:
    names = entry[section]
    if not isinstance(names, dict) or not all(isinstance(name, str | None) for name in names.values()):
        raise TigonError(f"`{section}` must be an object whose values are strings.")
    _check_keys(names, [field.name for field in fields(kind)], f"`{section}`")
    return {key: name for key, name in names.items() if name}


def _check_listed(names: Collection[str], needed: Iterable[str], section: str) -> None:
    if missing := [f"`{key}`" for key in needed if key not in names]:
        raise TigonError(f"`{section}` must name {' and '.join(missing)}: what it leaves out has no default.")


def _check_keys(keys: Iterable[str], known: Sequence[str], owner: str) -> None:
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key, known, n=1)
            advice = f"Did you mean `{close[0]}`?" if close else f"It can have {', '.join(known)}."
            raise TigonError(f"`{key}` is not a key of {owner}. {advice}")
