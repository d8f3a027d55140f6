"""A fingerprint of stored weights, from a sample of every tensor.

It depends on the tensors' names, shapes and values. It does not depend on the files that hold them, on how
routed experts are laid out, on whether a tied head is stored, or on a cast to a wider dtype.
"""

import hashlib
import json
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from tigon.checkpoint.reader import DTYPES, ONE_EXPERT, STACKED_EXPERTS, weight_files
from tigon.errors import TigonError
from tigon.runtime import heartbeat

# Stored fingerprints depend on these numbers, so a change to them would refuse every saved adapter.
_RUNS, _RUN_LENGTH = 8, 2048  # An ordinary tensor is sampled in evenly spaced runs of elements.
_TILE_BUDGET, _SMALLEST_TILE, _LARGEST_TILE = 2**17, 4, 64  # An expert's matrix is sampled in one square.

_READER_THREADS = 16  # A network file system answers each small read slowly, but many at once.
# Like the expert names, these are fixed by the stored fingerprints, so they do not come from a `ModelSpec`.
_STORED_EMBEDDING, _STORED_HEAD = "model.embed_tokens.weight", "lm_head.weight"


class _TensorLocation(NamedTuple):
    """The location of a tensor in a file, or of one expert's matrix within such a tensor."""

    file: Path
    offset: int  # The offset is in bytes.
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, int] | None = None  # Only an expert's matrix has strides, in elements.


def model_fingerprint(folder: Path) -> str:
    """Returns the fingerprint of the model in a folder."""
    return fingerprint(weight_files(folder))


def fingerprint(files: Iterable[Path], settings: object = None) -> str:
    """Returns the fingerprint of the tensors in safetensors `files` and of any JSON `settings`."""
    views = dict(_split_experts({name: view for file in files for name, view in _tensors_in(file)}))
    experts = sum(view.strides is not None for view in views.values())
    tile_side = min(max(_TILE_BUDGET // max(experts, 1), _SMALLEST_TILE), _LARGEST_TILE)
    with ThreadPoolExecutor(_READER_THREADS) as readers:
        digests = dict(
            zip(views, readers.map(lambda view: _digest(view, tile_side), views.values()), strict=True)
        )
    if digests.get(_STORED_HEAD) == digests.get(_STORED_EMBEDDING):
        digests.pop(_STORED_HEAD, None)
    return hashlib.sha256(json.dumps([digests, settings], sort_keys=True).encode()).hexdigest()[:16]


def _tensors_in(path: Path) -> Iterator[tuple[str, _TensorLocation]]:
    """Parses a file's header. The safetensors library hides offsets, and its memory map reads far ahead."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, path.stat().st_size)))
        for name, entry in header.items():
            # Saving a model with transformers drops these, and Tigon runs none of them.
            if name == "__metadata__" or name.startswith("mtp.") or name.endswith(".inv_freq"):
                continue
            start = 8 + length + entry["data_offsets"][0]
            view = _TensorLocation(path, start, DTYPES[entry["dtype"]], tuple(entry["shape"]))
            yield name.replace("model.language_model.", "model.", 1), view
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise TigonError(f"{path} is damaged ({error}). Copy it again.") from error


def _split_experts(tensors: Mapping[str, _TensorLocation]) -> Iterator[tuple[str, _TensorLocation]]:
    """Gives each routed expert three [outputs, inputs] matrices, however the checkpoint stores them."""
    for name, view in tensors.items():
        if ONE_EXPERT.fullmatch(name) and len(view.shape) == 2:
            yield name, view._replace(strides=(view.shape[1], 1))
            continue
        experts, _, projection = name.rpartition(".")
        gate_up, down = (tensors.get(f"{experts}.{each}") for each in ("gate_up_proj", "down_proj"))
        if not (STACKED_EXPERTS.fullmatch(name) and gate_up and down):
            yield name, view
            continue
        count, rows, columns = view.shape
        size, strides = rows * columns, (columns, 1)
        if gate_up.shape[1] != 2 * down.shape[2]:  # Both are stored as [experts, inputs, outputs].
            rows, columns, strides = columns, rows, (1, columns)
        parts = ("down",) if projection == "down_proj" else ("gate", "up")
        rows //= len(parts)
        for expert in range(count):
            for index, part in enumerate(parts):
                offset = view.offset + (expert * size + index * rows * strides[0]) * view.dtype.itemsize
                matrix = view._replace(offset=offset, shape=(rows, columns), strides=strides)
                yield f"{experts}.{expert}.{part}_proj.weight", matrix


def _digest(view: _TensorLocation, tile_side: int) -> str:
    count = math.prod(view.shape)
    if view.strides:
        tile = [min(tile_side, size) for size in view.shape]
        span = 1 + sum((size - 1) * stride for size, stride in zip(tile, view.strides, strict=True))
        sample = _read(view, [0], span).as_strided(tile, view.strides)
    elif count <= _RUNS * _RUN_LENGTH:
        sample = _read(view, [0], count)
    else:
        starts = [run * (count - _RUN_LENGTH) // (_RUNS - 1) for run in range(_RUNS)]
        sample = _read(view, starts, _RUN_LENGTH)
    heartbeat.beat()
    return hashlib.sha256(repr(view.shape).encode() + sample.float().numpy().tobytes()).hexdigest()


def _read(view: _TensorLocation, starts: Sequence[int], length: int) -> torch.Tensor:
    """Reads `length` elements at each of `starts`, and concatenates them."""
    size = view.dtype.itemsize
    with view.file.open("rb", buffering=0) as file:
        runs = [os.pread(file.fileno(), length * size, view.offset + start * size) for start in starts]
    if any(len(run) < length * size for run in runs):
        raise TigonError(f"{view.file} is damaged (it is cut short). Copy it again.")
    return torch.frombuffer(bytearray().join(runs), dtype=view.dtype) if length else torch.empty(0)
