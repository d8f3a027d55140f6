"""Saves a model or an adapter as the files that transformers and PEFT load, in the source's layout."""

import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from safetensors import SafetensorError

from tigon.checkpoint import block_fp8
from tigon.checkpoint.hub import SIDE_FILES
from tigon.checkpoint.output_dir import model_files_in, run_files
from tigon.checkpoint.parallel_write import write_on_all_ranks
from tigon.checkpoint.provenance import BaseRecord
from tigon.checkpoint.reader import INDEX_FILE, Checkpoint
from tigon.checkpoint.writer import (
    TensorEntry,
    TensorFiles,
    entry_of_shard,
    size_of,
    split_into_files,
)
from tigon.errors import SharedError, TigonError
from tigon.finetune import lora
from tigon.parallel.shards import Shard
from tigon.runtime import storage
from tigon.runtime.files import read_json_object
from tigon.runtime.host_group import SINGLE_PROCESS, HostGroup
from tigon.runtime.publishing import MODEL_ENTRY_FILES, Publisher, draft_in, require_published, write_json

SHARD_BYTES = 2**32
# A file of one of these names would be loaded in place of a new model's files, or together with them.
LOADED_FILES = (*MODEL_ENTRY_FILES, *SIDE_FILES, lora.CONFIG_FILE)
_SHARD_NAME = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


class ModelFiles:
    """The files of a model or an adapter in training.

    It holds views of the model's memory, so each save writes the weights as they are at that moment. `base`
    describes the weights under an adapter, and is recorded beside it.
    """

    def __init__(
        self,
        shards: Mapping[str, Shard],
        source: Checkpoint,
        adapters: lora.Adapters | None = None,
        base_model: str = "",
        shard_bytes: int = SHARD_BYTES,
        *,
        base: BaseRecord | None = None,
    ) -> None:
        self._source, self._adapters, self._base_model = source, adapters, base_model
        self._base = base
        self._names: set[str] = set()
        if adapters:
            stored_shards = {key: shards[name] for key, name in adapters.names.items()}
            self.entries = {key: entry_of_shard(piece, piece.dtype) for key, piece in stored_shards.items()}
            self.files = {lora.WEIGHT_FILE: self.entries}
        else:
            stored_shards = source.stored_shards(shards)
            self.entries = {
                name: _model_entry(name, stored_shards.get(name), source) for name in source.tensors
            }
            # Training waits for a save only until the last trained tensor, so those come first.
            ordered = sorted(self.entries.items(), key=lambda item: not item[1].trains)
            self.files = split_into_files(dict(ordered), "model", shard_bytes)
        # The files have the source's dtypes, which may be narrower than those that train.
        dtypes = [(piece, self.entries[key].dtype) for key, piece in stored_shards.items()]
        self.rounded = {
            piece.name for piece, dtype in dtypes if torch.promote_types(piece.dtype, dtype) != dtype
        }

    def write_metadata(self, folder: Path, documents: Mapping[str, object]) -> None:
        """Writes every file except the tensors. `documents` maps further file names to JSON values."""
        # With a config.json, transformers would mistake an adapter's folder for a full model.
        _write_side_files(
            self._source, folder, {**documents, **({"config.json": None} if self._adapters else {})}
        )
        write_index(self.files, folder)
        if self._adapters:
            self._adapters.write_config(folder, self._base.model.name if self._base else self._base_model)
            if self._base:
                self._base.write(folder)

    def names(self) -> set[str]:
        """Returns the names of all the files that a save writes."""
        if not self._names:
            with tempfile.TemporaryDirectory() as folder:
                self.write_metadata(Path(folder), {})
                described = filter(Path.is_file, Path(folder).rglob("*"))
                self._names = {*self.files, *(str(path.relative_to(folder)) for path in described)}
        return self._names

    def save(
        self, output_dir: Path, documents: Mapping[str, object], host_group: HostGroup = SINGLE_PROCESS
    ) -> None:
        """Saves into `output_dir`.

        An earlier run's model is replaced only once every new file is complete.
        """

        def publish() -> Path:
            return run_files(output_dir).publish(draft, model_files_in(output_dir), LOADED_FILES)

        with (
            _save_errors(output_dir),
            host_group.enter_on_rank0(partial(draft_in, output_dir)) as draft,
        ):
            host_group.run_on_rank0(partial(self.write_metadata, draft, documents))
            write_on_all_ranks(draft, self.files, host_group)
            place = host_group.run_on_rank0(publish)
        require_published(place, output_dir, "output_dir")


def check_disk_space(
    output_dir: Path, source: Checkpoint, needed_bytes: int, key: str = "output_dir"
) -> None:
    """Refuses an output folder that is the source model, or whose disk is too full."""
    if output_dir.resolve() == source.folder.resolve():
        raise TigonError(f"{key}: {output_dir} is the model being trained. Choose another folder.")
    if (free := storage.free_bytes(output_dir)) < needed_bytes:
        raise TigonError(
            f"{key}: {output_dir} has {free / 2**30:.1f} GiB free, but the model needs "
            f"{needed_bytes / 2**30:.1f} GiB. Free some space, or choose another folder."
        )


@contextmanager
def export_draft(source: Checkpoint, output_dir: Path, documents: Mapping[str, object]) -> Iterator[Path]:
    """Yields a draft folder to add weights to, and then publishes it as `output_dir`.

    The draft already has the source's side files, and `documents` as JSON. A document of None leaves that
    side file out.
    """
    publisher = Publisher(output_dir, "export")
    with _save_errors(output_dir), draft_in(output_dir) as draft:
        _write_side_files(source, draft, documents)
        earlier = publisher.owned() | model_files_in(output_dir)
        shards = (path.name for path in output_dir.iterdir() if _SHARD_NAME.fullmatch(path.name))
        described = (path.name for path in draft.iterdir() if path.is_file())
        publisher.require_free([*LOADED_FILES, *shards, *described], "export_dir", earlier)
        yield draft
        place = publisher.publish(draft, earlier, LOADED_FILES)
    require_published(place, output_dir, "export_dir")


@contextmanager
def _save_errors(output_dir: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError, SharedError) as error:
        raise TigonError(f"Cannot save the model in {output_dir}: {error}") from error


def _model_entry(name: str, piece: Shard | None, source: Checkpoint) -> TensorEntry:
    stored = source.tensors[name]
    # A frozen weight that was cast for training would come back rounded.
    if piece is None or (not piece.trains and piece.dtype != stored.dtype):
        return TensorEntry(stored.shape, stored.dtype, lambda: [source.read(name)])
    return entry_of_shard(piece, stored.dtype)


def _write_side_files(source: Checkpoint, folder: Path, documents: Mapping[str, object]) -> None:
    if "config.json" not in documents and (path := source.folder / "config.json").is_file():
        config = read_json_object(path)
        if config.pop(block_fp8.CONFIG_KEY, None):  # Weights that were read from FP8 are written in bf16.
            documents = {"config.json": config, **documents}
    for name in SIDE_FILES:
        if name not in documents and (source.folder / name).is_file():
            storage.copy(source.folder / name, folder / name)
    for name, document in documents.items():
        if document is not None:
            write_json(folder / name, document)


def write_index(files: TensorFiles, folder: Path) -> None:
    """Writes the index of a model that has several files."""
    if len(files) > 1:
        weight_map = {name: file_name for file_name, entries in files.items() for name in entries}
        write_json(
            folder / INDEX_FILE, {"metadata": {"total_size": size_of(files)}, "weight_map": weight_map}
        )
