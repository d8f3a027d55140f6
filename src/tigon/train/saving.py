"""An adapter, or a model in its source's own layout, as the files that transformers and PEFT load."""

import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor

from tigon.errors import TigonError
from tigon.train import lora
from tigon.train.checkpoint import INDEX_FILE, Checkpoint, StoredTensor
from tigon.train.model_folder import SIDE_FILES, WEIGHT_FILES
from tigon.train.publishing import complete_model, draft_in, publish_model, write_json
from tigon.train.tensor_files import Entry, Files, entry_of, require_finite, shard, size_of, write_files

SHARD_BYTES = 2**32


class ModelFiles:
    """It holds views of the model's memory, so it gives the weights as they are when they are written."""

    def __init__(
        self,
        model: torch.nn.Module,
        source: Checkpoint,
        adapters: lora.Adapters | None = None,
        base_model: str = "",
        shard_bytes: int = SHARD_BYTES,
    ) -> None:
        self._source, self._adapters, self._base_model = source, adapters, base_model
        if adapters:
            self.entries = {name: entry_of(t, trains=True) for name, t in adapters.tensors().items()}
            self.files = {lora.WEIGHT_FILE: self.entries}
        else:
            self.entries = _model_entries(model, source)
            self.files = shard(self.entries, "model", shard_bytes)

    def describe(self, folder: Path, documents: Mapping[str, object]) -> None:
        """Writes all but the tensors."""
        _write_side_files(self._source, folder, documents)
        _write_index(self.files, folder)
        if self._adapters:
            # With it, transformers would take the folder for a whole model.
            (folder / "config.json").unlink()
            self._adapters.write_config(folder, self._base_model)

    def save(self, output_dir: Path, documents: Mapping[str, object]) -> None:
        with _replacing_model(output_dir) as folder:
            self.describe(folder, documents)
            write_files(folder, self.files)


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


def save_model(
    model: torch.nn.Module,
    source: Checkpoint,
    output_dir: Path,
    documents: Mapping[str, object],
    shard_bytes: int = SHARD_BYTES,
) -> None:
    ModelFiles(model, source, shard_bytes=shard_bytes).save(output_dir, documents)


def save_adapters(
    adapters: lora.Adapters,
    source: Checkpoint,
    base_model: str,
    output_dir: Path,
    documents: Mapping[str, object],
) -> None:
    ModelFiles(adapters.peft_model, source, adapters, base_model).save(output_dir, documents)


@contextmanager
def staging(source: Checkpoint, output_dir: Path, documents: Mapping[str, object]) -> Iterator[Path]:
    """A folder with the source's side files and `documents` as JSON, to add weights to."""
    with _replacing_model(output_dir) as folder:
        _write_side_files(source, folder, documents)
        yield folder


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
def _replacing_model(output_dir: Path) -> Iterator[Path]:
    """`output_dir` is untouched until every new file is whole, so a failed save spoils no earlier model."""
    try:
        complete_model(output_dir)
        with draft_in(output_dir) as folder:
            yield folder
            # An earlier model's leftovers would be loaded in place of the new files, or beside them.
            patterns = (*WEIGHT_FILES, *SIDE_FILES, lora.CONFIG_FILE, lora.WEIGHT_FILE)
            publish_model(folder, (file.name for pattern in patterns for file in output_dir.glob(pattern)))
    except (OSError, SafetensorError) as error:
        raise TigonError(f"Cannot save the model in {output_dir}: {error}") from error


def _model_entries(model: torch.nn.Module, source: Checkpoint) -> dict[str, Entry]:
    places = source.places(model.state_dict(keep_vars=True))

    def entry(name: str, stored: StoredTensor) -> Entry:
        place = places.get(name)
        # A frozen weight that was cast for training would come back rounded.
        if place is None or (not place.requires_grad and place.dtype != stored.dtype):
            return _fetched(name, stored, source.read)
        return entry_of(place.detach(), stored.dtype, trains=place.requires_grad)

    return {name: entry(name, stored) for name, stored in source.tensors.items()}


def _fetched(name: str, stored: StoredTensor, fetch: Callable[[str], Tensor]) -> Entry:
    return Entry(stored.shape, stored.dtype, lambda: [fetch(name)])


def _write_side_files(source: Checkpoint, folder: Path, documents: Mapping[str, object]) -> None:
    for name in SIDE_FILES:
        if (source.folder / name).is_file():
            shutil.copyfile(source.folder / name, folder / name)
    for name, document in documents.items():
        write_json(folder / name, document)


def _write_index(files: Files, folder: Path) -> None:
    if len(files) > 1:
        weight_map = {name: file_name for file_name, entries in files.items() for name in entries}
        write_json(
            folder / INDEX_FILE, {"metadata": {"total_size": size_of(files)}, "weight_map": weight_map}
        )
