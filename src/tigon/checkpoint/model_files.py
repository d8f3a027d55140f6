"""An adapter, or a model in its source's own layout, as the files that transformers and PEFT load."""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from tigon.checkpoint import block_fp8
from tigon.checkpoint.hub import SIDE_FILES
from tigon.checkpoint.output_dir import model_files_in, run_files
from tigon.checkpoint.reader import INDEX_FILE, Checkpoint, StoredTensor
from tigon.checkpoint.writer import Entry, Files, entry_of_shard, require_finite, shard, size_of, write_files
from tigon.errors import SharedError, TigonError
from tigon.finetune import lora
from tigon.parallel.shards import Shard
from tigon.runtime.files import read_json_object
from tigon.runtime.host_group import SINGLE_PROCESS, HostGroup
from tigon.runtime.publishing import MODEL_ENTRANCES, Publisher, draft_in, require_published, write_json

SHARD_BYTES = 2**32
# A file of one of these names would be loaded in place of a new model's files, or together with them.
LOADED_FILES = (*MODEL_ENTRANCES, *SIDE_FILES, lora.CONFIG_FILE)
_SHARD_NAME = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


class ModelFiles:
    """It holds views of the model's memory, so it gives the weights as they are when they are written."""

    def __init__(
        self,
        shards: Mapping[str, Shard],
        source: Checkpoint,
        adapters: lora.Adapters | None = None,
        base_model: str = "",
        shard_bytes: int = SHARD_BYTES,
    ) -> None:
        self._source, self._adapters, self._base_model = source, adapters, base_model
        if adapters:
            pieces = {key: shards[name] for key, name in adapters.names.items()}
            self.entries = {key: entry_of_shard(piece, piece.dtype) for key, piece in pieces.items()}
            self.files = {lora.WEIGHT_FILE: self.entries}
        else:
            pieces = source.pieces(shards)
            self.entries = {name: _model_entry(name, pieces.get(name), source) for name in source.tensors}
            self.files = shard(self.entries, "model", shard_bytes)
        # The files have the source's dtypes, which may be narrower than those that train.
        dtypes = [(piece, self.entries[key].dtype) for key, piece in pieces.items()]
        self.rounded = {
            piece.name for piece, dtype in dtypes if torch.promote_types(piece.dtype, dtype) != dtype
        }

    def describe(self, folder: Path, documents: Mapping[str, object]) -> None:
        """Writes all but the tensors."""
        _write_side_files(self._source, folder, documents)
        _write_index(self.files, folder)
        if self._adapters:
            # With it, transformers would take the folder for a whole model.
            (folder / "config.json").unlink()
            self._adapters.write_config(folder, self._base_model)

    def names(self) -> set[str]:
        """Returns the names of all the files that a save writes."""
        with tempfile.TemporaryDirectory() as folder:
            self.describe(Path(folder), {})
            described = filter(Path.is_file, Path(folder).rglob("*"))
            return {*self.files, *(str(path.relative_to(folder)) for path in described)}

    def save(
        self, output_dir: Path, documents: Mapping[str, object], host_group: HostGroup = SINGLE_PROCESS
    ) -> None:
        """Replaces an earlier run's model, but only once every new file is whole."""

        def publish() -> Path:
            return run_files(output_dir).publish(draft, model_files_in(output_dir), LOADED_FILES)

        with (
            _explaining_failure(output_dir),
            host_group.enter_on_rank0(partial(draft_in, output_dir)) as draft,
        ):
            host_group.run_on_rank0(partial(self.describe, draft, documents))
            write_files(draft, self.files, lambda: None, host_group)
            place = host_group.run_on_rank0(publish)
        require_published(place, output_dir, "output_dir")


def check_room(output_dir: Path, source: Checkpoint, needed_bytes: int, key: str = "output_dir") -> None:
    if output_dir.resolve() == source.folder.resolve():
        raise TigonError(f"{key}: {output_dir} is the model being trained. Choose another folder.")
    if (free := free_bytes(output_dir)) < needed_bytes:
        raise TigonError(
            f"{key}: {output_dir} has {free / 2**30:.1f} GiB free, but the model needs "
            f"{needed_bytes / 2**30:.1f} GiB. Make room, or choose another folder."
        )


def free_bytes(folder: Path) -> int:
    return shutil.disk_usage(next(path for path in (folder, *folder.resolve().parents) if path.exists())).free


@contextmanager
def staging(source: Checkpoint, output_dir: Path, documents: Mapping[str, object]) -> Iterator[Path]:
    """A folder with the source's side files and `documents` as JSON, to add weights to."""
    publisher = Publisher(output_dir, "export")
    with _explaining_failure(output_dir), draft_in(output_dir) as draft:
        _write_side_files(source, draft, documents)
        earlier = publisher.owned() | model_files_in(output_dir)
        shards = (path.name for path in output_dir.iterdir() if _SHARD_NAME.fullmatch(path.name))
        described = (path.name for path in draft.iterdir() if path.is_file())
        publisher.require_free([*LOADED_FILES, *shards, *described], "export_dir", earlier)
        yield draft
        place = publisher.publish(draft, earlier, LOADED_FILES)
    require_published(place, output_dir, "export_dir")


def finite_copy(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    stored = tensor.detach().contiguous().to("cpu", dtype, copy=True)
    require_finite(name, stored)
    return stored


def write_weights(
    tensors: Mapping[str, StoredTensor], fetch: Callable[[str], Tensor], folder: Path, shard_bytes: int
) -> None:
    """Fetches each tensor once, in order, and holds one at a time."""
    files = shard(
        {name: _fetched(name, stored, fetch) for name, stored in tensors.items()}, "model", shard_bytes
    )
    _write_index(files, folder)
    write_files(folder, files)


@contextmanager
def _explaining_failure(output_dir: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, SharedError) as error:
        raise TigonError(f"Cannot save the model in {output_dir}: {error}") from error


def _model_entry(name: str, piece: Shard | None, source: Checkpoint) -> Entry:
    stored = source.tensors[name]
    # A frozen weight that was cast for training would come back rounded.
    if piece is None or (not piece.trains and piece.dtype != stored.dtype):
        return _fetched(name, stored, source.read)
    return entry_of_shard(piece, stored.dtype)


def _fetched(name: str, stored: StoredTensor, fetch: Callable[[str], Tensor]) -> Entry:
    return Entry(stored.shape, stored.dtype, lambda: [fetch(name)])


def _write_side_files(source: Checkpoint, folder: Path, documents: Mapping[str, object]) -> None:
    for name in SIDE_FILES:
        if (source.folder / name).is_file():
            shutil.copyfile(source.folder / name, folder / name)
    for name, document in documents.items():
        write_json(folder / name, document)
    if (path := folder / "config.json").is_file():
        config = read_json_object(path)
        if config.pop(block_fp8.CONFIG_KEY, None):  # What was read from FP8 is written in bf16.
            write_json(path, config)


def _write_index(files: Files, folder: Path) -> None:
    if len(files) > 1:
        weight_map = {name: file_name for file_name, entries in files.items() for name in entries}
        write_json(
            folder / INDEX_FILE, {"metadata": {"total_size": size_of(files)}, "weight_map": weight_map}
        )
