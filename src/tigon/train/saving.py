"""The output folder: checked before training, and filled with an adapter or a model in its own layout."""

import json
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from tigon.errors import TigonError
from tigon.train import lora
from tigon.train.checkpoint import INDEX_FILE, SINGLE_FILE, Checkpoint, StoredTensor
from tigon.train.model_folder import SIDE_FILES, WEIGHT_FILES

SHARD_BYTES = 2**32  # One shard is in host memory at a time.


def check_room(output_dir: Path, source: Checkpoint, needed_bytes: int, key: str = "output_dir") -> None:
    if output_dir.resolve() == source.folder.resolve():
        raise TigonError(f"{key}: {output_dir} is the model being trained. Choose another folder.")
    existing = next(folder for folder in (output_dir, *output_dir.resolve().parents) if folder.exists())
    if (free := shutil.disk_usage(existing).free) < needed_bytes:
        raise TigonError(
            f"{key}: {output_dir} has {free / 2**30:.1f} GiB free, but the model needs "
            f"{needed_bytes / 2**30:.1f} GiB. Make room, or choose another folder."
        )


def save_model(
    model: torch.nn.Module,
    source: Checkpoint,
    output_dir: Path,
    documents: Mapping[str, object],
    shard_bytes: int = SHARD_BYTES,
) -> None:
    places = source.places(model.state_dict(keep_vars=True))

    def tensor_to_store(name: str) -> torch.Tensor:
        place, dtype = places.get(name), source.tensors[name].dtype
        # A frozen weight that was cast for training would come back rounded.
        if place is None or (not place.requires_grad and place.dtype != dtype):
            return source.read(name)
        return finite_copy(name, place, dtype)

    with staging(source, output_dir, documents) as folder:
        write_weights(source.tensors, tensor_to_store, folder, shard_bytes)


def save_adapters(
    adapters: lora.Adapters,
    source: Checkpoint,
    base_model: str,
    output_dir: Path,
    documents: Mapping[str, object],
) -> None:
    with staging(source, output_dir, documents) as folder:
        # With it, transformers would take the folder for a whole model.
        (folder / "config.json").unlink()
        adapters.write_config(folder, base_model)
        tensors = {
            name: finite_copy(name, tensor, tensor.dtype) for name, tensor in adapters.tensors().items()
        }
        _write_tensors(tensors, folder / lora.WEIGHT_FILE)


@contextmanager
def staging(source: Checkpoint, output_dir: Path, documents: Mapping[str, object]) -> Iterator[Path]:
    """A folder with the source's side files and `documents` as JSON, to add weights to.

    `output_dir` is untouched until every new file is whole, so a failed save spoils no earlier model.
    """
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=output_dir) as temporary:
            folder = Path(temporary)
            for name in SIDE_FILES:
                if (source.folder / name).is_file():
                    shutil.copyfile(source.folder / name, folder / name)
            for name, document in documents.items():
                _write_json(folder / name, document)
            yield folder
            _publish(folder, output_dir)
    except (OSError, SafetensorError) as error:
        raise TigonError(f"Cannot save the model in {output_dir}: {error}") from error


def finite_copy(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    # Always a copy, because safetensors refuses tensors that share memory, as tied weights do.
    stored = tensor.detach().contiguous().to("cpu", dtype, copy=True)
    # Both extremes are NaN if any value is, and finding them needs no copy of the tensor.
    if not all(extreme.isfinite() for extreme in stored.aminmax()):
        raise TigonError(
            f"{name} is not finite as {dtype} after training, so nothing is saved. "
            "The run diverged: lower learning_rate."
        )
    return stored


def write_weights(
    tensors: Mapping[str, StoredTensor], fetch: Callable[[str], torch.Tensor], folder: Path, shard_bytes: int
) -> None:
    shards = _shards(tensors, shard_bytes)
    for file_name, names in shards.items():
        _write_tensors({name: fetch(name) for name in names}, folder / file_name)
    if len(shards) > 1:
        weight_map = {name: file_name for file_name, names in shards.items() for name in names}
        total = sum(stored.nbytes for stored in tensors.values())
        _write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_tensors(tensors: dict[str, torch.Tensor], path: Path) -> None:
    # safetensors writes through a private temporary file, which a server's account could not read.
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, {"format": "pt"})
    path.chmod(mode)


def _shards(tensors: Mapping[str, StoredTensor], shard_bytes: int) -> dict[str, list[str]]:
    shards: list[list[str]] = []
    room = 0
    for name, stored in tensors.items():
        if not shards or stored.nbytes > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= stored.nbytes
    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": names for n, names in enumerate(shards, 1)}


def _publish(folder: Path, output_dir: Path) -> None:
    # An earlier model's leftovers would be loaded in place of the new files, or beside them.
    for pattern in (*WEIGHT_FILES, *SIDE_FILES, lora.CONFIG_FILE, lora.WEIGHT_FILE):
        for stale in output_dir.glob(pattern):
            stale.unlink()
    for file in list(folder.iterdir()):
        file.replace(output_dir / file.name)


def _write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n", encoding="utf-8")
