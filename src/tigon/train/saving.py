"""The output folder: checked before training, and filled with a model in its source's own layout."""

import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from tigon.errors import TigonError
from tigon.train.checkpoint import INDEX_FILE, SINGLE_FILE, Checkpoint
from tigon.train.model_folder import SIDE_FILES, WEIGHT_FILES

SHARD_BYTES = 2**32  # One shard is in host memory at a time.


def check_room(output_dir: Path, source: Checkpoint) -> None:
    if output_dir.resolve() == source.folder.resolve():
        raise TigonError(f"output_dir: {output_dir} is the model being trained. Choose another folder.")
    existing = next(folder for folder in (output_dir, *output_dir.resolve().parents) if folder.exists())
    if (free := shutil.disk_usage(existing).free) < source.nbytes:
        raise TigonError(
            f"output_dir: {output_dir} has {free / 2**30:.1f} GiB free, but the model needs "
            f"{source.nbytes / 2**30:.1f} GiB. Make room, or choose another folder."
        )


def save_model(
    model: torch.nn.Module,
    source: Checkpoint,
    output_dir: Path,
    documents: Mapping[str, object],
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes the weights, the source's side files, and `documents` as JSON files.

    Nothing in the folder is touched until every new file is whole, so a failed save spoils no earlier model.
    """
    try:
        output_dir.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=output_dir) as temporary:
            staging = Path(temporary)
            for name in SIDE_FILES:
                if (source.folder / name).is_file():
                    shutil.copyfile(source.folder / name, staging / name)
            for name, document in documents.items():
                _write_json(staging / name, document)
            _write_weights(model, source, staging, shard_bytes)
            _publish(staging, output_dir)
    except (OSError, SafetensorError) as error:
        raise TigonError(f"Cannot save the model in {output_dir}: {error}") from error


def _write_weights(model: torch.nn.Module, source: Checkpoint, folder: Path, shard_bytes: int) -> None:
    places = source.places(model.state_dict(keep_vars=True))

    def tensor_to_store(name: str) -> torch.Tensor:
        place, dtype = places.get(name), source.tensors[name].dtype
        # A frozen weight that was cast for training would come back rounded.
        if place is None or (not place.requires_grad and place.dtype != dtype):
            return source.read(name)
        # Always a copy, because safetensors refuses tensors that share memory, as tied weights do.
        stored = place.detach().contiguous().to("cpu", dtype, copy=True)
        # Both extremes are NaN if any value is, and finding them needs no copy of the tensor.
        if not all(extreme.isfinite() for extreme in stored.aminmax()):
            raise TigonError(
                f"{name} is not finite as {dtype} after training, so nothing is saved. "
                "The run diverged: lower learning_rate."
            )
        return stored

    shards = _shards(source, shard_bytes)
    for file_name, names in shards.items():
        save_file({name: tensor_to_store(name) for name in names}, folder / file_name, {"format": "pt"})
        # safetensors writes through a private temporary file, which a server's account could not read.
        shutil.copymode(folder / "config.json", folder / file_name)
    if len(shards) > 1:
        weight_map = {name: file_name for file_name, names in shards.items() for name in names}
        _write_json(
            folder / INDEX_FILE, {"metadata": {"total_size": source.nbytes}, "weight_map": weight_map}
        )


def _shards(source: Checkpoint, shard_bytes: int) -> dict[str, list[str]]:
    shards: list[list[str]] = []
    room = 0
    for name, stored in source.tensors.items():
        if not shards or stored.nbytes > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(name)
        room -= stored.nbytes
    if len(shards) == 1:
        return {SINGLE_FILE: shards[0]}
    return {f"model-{n:05d}-of-{len(shards):05d}.safetensors": names for n, names in enumerate(shards, 1)}


def _publish(staging: Path, output_dir: Path) -> None:
    # An earlier model's leftovers would be loaded in place of the new files, or beside them.
    for pattern in (*WEIGHT_FILES, *SIDE_FILES):
        for stale in output_dir.glob(pattern):
            stale.unlink()
    for file in list(staging.iterdir()):
        file.replace(output_dir / file.name)


def _write_json(path: Path, document: object) -> None:
    path.write_text(json.dumps(document, indent=2, allow_nan=False) + "\n", encoding="utf-8")
