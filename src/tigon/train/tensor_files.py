"""Writes safetensors files through one small buffer. The library's writer needs a whole file in memory."""

import errno
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tigon.errors import TigonError

BUFFER_BYTES = 2**23

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int32: "I32",
    torch.uint8: "U8",
}


@dataclass(frozen=True)
class Entry:
    """A tensor to store."""

    shape: Sequence[int]
    dtype: torch.dtype
    parts: Callable[[], Sequence[Tensor]]  # Its values in order, on any device, in any layout and dtype.
    trains: bool = False  # The parts are the very memory that an update changes.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Files = dict[str, dict[str, Entry]]


def entry_of(tensor: Tensor, dtype: torch.dtype | None = None, *, trains: bool = False) -> Entry:
    return Entry(tensor.shape, dtype or tensor.dtype, lambda: [tensor.detach()], trains)


def shard(entries: Mapping[str, Entry], stem: str, shard_bytes: int) -> Files:
    shards: list[dict[str, Entry]] = []
    room = 0
    for name, entry in entries.items():
        if not shards or entry.nbytes > room:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = entry
        room -= entry.nbytes
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {f"{stem}-{n:05d}-of-{len(shards):05d}.safetensors": held for n, held in enumerate(shards, 1)}


def size_of(files: Files) -> int:
    return sum(entry.nbytes for entries in files.values() for entry in entries.values())


def write_files(folder: Path, files: Files, copied: Callable[[], None] = lambda: None) -> None:
    """What trains is written first. Once `copied` is called, it is free to change."""
    if (free := shutil.disk_usage(folder).free) < (needed := size_of(files)):
        raise OSError(
            errno.ENOSPC, f"{needed / 2**30:.2f} GiB are needed and {free / 2**30:.2f} GiB are free"
        )
    buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu")
    with ExitStack() as stack:
        placed = []
        for file_name, entries in files.items():
            descriptor = stack.enter_context((folder / file_name).open("wb", buffering=0)).fileno()
            header, offsets = _lay_out(entries)
            _write_at(descriptor, 0, memoryview(header))
            placed += [(name, entry, descriptor, offsets[name]) for name, entry in entries.items()]
        for trains in (True, False):
            for name, entry, descriptor, offset in placed:
                if entry.trains == trains:
                    buffer = _write_entry(name, entry, descriptor, offset, buffer)
            if trains:
                copied()


def require_finite(name: str, tensor: Tensor) -> None:
    # Both extremes are NaN if any value is, and finding them needs no copy of the tensor.
    if tensor.numel() and not all(math.isfinite(extreme) for extreme in tensor.aminmax()):
        raise TigonError(
            f"{name} is not finite as {tensor.dtype} after training, so nothing is saved. "
            "The run diverged: lower learning_rate."
        )


def _lay_out(entries: Mapping[str, Entry]) -> tuple[bytes, dict[str, int]]:
    """The header, and where each tensor starts. Wide dtypes come first, which aligns every tensor."""
    described: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[name], end = end, end + entry.nbytes
        described[name] = {
            "dtype": _DTYPE_NAMES[entry.dtype],
            "shape": list(entry.shape),
            "data_offsets": [starts[name], end],
        }
    text = json.dumps(described, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}


def _write_entry(name: str, entry: Entry, descriptor: int, offset: int, buffer: Tensor) -> Tensor:
    """Returns the buffer, which is pinned from the first tensor on a GPU."""
    end = offset + entry.nbytes
    for part in entry.parts():
        if part.is_cuda and not buffer.is_pinned():
            buffer = buffer.pin_memory()
        for chunk in _chunks(part, BUFFER_BYTES // entry.dtype.itemsize):
            raw = buffer[: chunk.numel() * entry.dtype.itemsize]
            # The device is far quicker than the host at transposing and casting.
            values = (
                raw.view(entry.dtype)
                .view(chunk.shape)
                .copy_(chunk.to(entry.dtype) if chunk.is_cuda else chunk)
            )
            if entry.trains and entry.dtype.is_floating_point:
                require_finite(name, values)
            offset = _write_at(descriptor, offset, raw.numpy().data)
    if offset != end:
        raise RuntimeError(f"{name} does not have the shape {list(entry.shape)} that it is stored as")
    return buffer


def _chunks(tensor: Tensor, most: int) -> Iterator[Tensor]:
    """Views of at most `most` elements, in row-major order."""
    if tensor.numel() <= most:
        yield tensor
    elif rows := most // tensor[0].numel():
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _chunks(row, most)


def _write_at(descriptor: int, offset: int, data: memoryview) -> int:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written
    return offset
