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

from tigon.checkpoint.reader import DTYPES, EXPERT_BANK, ONE_EXPERT, weight_files
from tigon.errors import TigonError
from tigon.runtime import heartbeat

# Stored fingerprints depend on these numbers, so a change to them would refuse every saved adapter.
_RUNS, _RUN_LENGTH = 8, 2048  # An ordinary tensor is sampled in evenly spaced runs of elements.
_TILE_BUDGET, _SMALLEST_TILE, _LARGEST_TILE = 2**17, 4, 64  # An expert's matrix is sampled in one square.

_READERS = 16  # A network file system answers each small read slowly, but many at once.
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


class _View(NamedTuple):
    """A tensor in a file, or one expert's matrix within such a tensor."""

    file: Path
    offset: int  # in bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, int] | None = None  # in elements. Only an expert's matrix has them.


def model_fingerprint(folder: Path) -> str:
    return fingerprint(weight_files(folder))


def fingerprint(files: Iterable[Path], settings: object = None) -> str:
    """The fingerprint of the tensors in safetensors `files`, and of JSON `settings` that belong with them."""
    views = dict(_split_experts({name: view for file in files for name, view in _tensors_in(file)}))
    experts = sum(view.strides is not None for view in views.values())
    side = min(max(_TILE_BUDGET // max(experts, 1), _SMALLEST_TILE), _LARGEST_TILE)
    with ThreadPoolExecutor(_READERS) as readers:
        digests = dict(zip(views, readers.map(lambda view: _digest(view, side), views.values()), strict=True))
    if digests.get(_HEAD) == digests.get(_EMBEDDING):
        digests.pop(_HEAD, None)
    return hashlib.sha256(json.dumps([digests, settings], sort_keys=True).encode()).hexdigest()[:16]


def _tensors_in(path: Path) -> Iterator[tuple[str, _View]]:
    """The safetensors library does not tell where a tensor lies, and its memory map would read far ahead."""
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(length, path.stat().st_size)))
        for name, entry in header.items():
            # Saving a model with transformers drops these, and Tigon runs none of them.
            if name == "__metadata__" or name.startswith("mtp.") or name.endswith(".inv_freq"):
                continue
            start = 8 + length + entry["data_offsets"][0]
            view = _View(path, start, DTYPES[entry["dtype"]], tuple(entry["shape"]))
            yield name.replace("model.language_model.", "model.", 1), view
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise TigonError(f"{path} is damaged ({error}). Copy it again.") from error


def _split_experts(tensors: Mapping[str, _View]) -> Iterator[tuple[str, _View]]:
    """Gives each routed expert three [outputs, inputs] matrices, however the checkpoint stores them."""
    for name, view in tensors.items():
        if ONE_EXPERT.fullmatch(name) and len(view.shape) == 2:
            yield name, view._replace(strides=(view.shape[1], 1))
            continue
        experts, _, bank = name.rpartition(".")
        gate_up, down = (tensors.get(f"{experts}.{each}") for each in ("gate_up_proj", "down_proj"))
        if not (EXPERT_BANK.fullmatch(name) and gate_up and down):
            yield name, view
            continue
        count, rows, columns = view.shape
        size, strides = rows * columns, (columns, 1)
        if gate_up.shape[1] != 2 * down.shape[2]:  # Both are stored as [experts, inputs, outputs].
            rows, columns, strides = columns, rows, (1, columns)
        parts = ("down",) if bank == "down_proj" else ("gate", "up")
        rows //= len(parts)
        for expert in range(count):
            for index, part in enumerate(parts):
                offset = view.offset + (expert * size + index * rows * strides[0]) * view.dtype.itemsize
                matrix = view._replace(offset=offset, shape=(rows, columns), strides=strides)
                yield f"{experts}.{expert}.{part}_proj.weight", matrix


def _digest(view: _View, side: int) -> str:
    count = math.prod(view.shape)
    if view.strides:
        tile = [min(side, size) for size in view.shape]
        span = 1 + sum((size - 1) * stride for size, stride in zip(tile, view.strides, strict=True))
        sample = _read(view, [0], span).as_strided(tile, view.strides)
    elif count <= _RUNS * _RUN_LENGTH:
        sample = _read(view, [0], count)
    else:
        starts = [run * (count - _RUN_LENGTH) // (_RUNS - 1) for run in range(_RUNS)]
        sample = _read(view, starts, _RUN_LENGTH)
    heartbeat.beat()
    return hashlib.sha256(repr(view.shape).encode() + sample.float().numpy().tobytes()).hexdigest()


def _read(view: _View, starts: Sequence[int], length: int) -> torch.Tensor:
    """The runs of `length` elements that begin at each of `starts`, end to end."""
    size = view.dtype.itemsize
    with view.file.open("rb", buffering=0) as file:
        runs = [os.pread(file.fileno(), length * size, view.offset + start * size) for start in starts]
    if any(len(run) < length * size for run in runs):
        raise TigonError(f"{view.file} is damaged (it is cut short). Copy it again.")
    return torch.frombuffer(bytearray().join(runs), dtype=view.dtype) if length else torch.empty(0)
