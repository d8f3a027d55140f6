"""Writes safetensors files front to back, which is all that a mounted object store allows.

All data passes through one small buffer, whereas the safetensors library's writer needs a whole file in
memory.
"""

import errno
import json
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from tigon.errors import TigonError
from tigon.optim.master_weights import SplitMaster
from tigon.parallel.shards import Region, Shard
from tigon.runtime import heartbeat
from tigon.runtime.storage import free_bytes

BUFFER_BYTES = 2**23

Part = Tensor | SplitMaster

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.int32: "I32",
    torch.uint8: "U8",
}


@dataclass(frozen=True)
class TensorEntry:
    """One tensor to write, whose values are fetched only when its turn comes."""

    shape: Sequence[int]
    dtype: torch.dtype
    # This returns the values in order, on any device and in any layout and dtype.
    parts: Callable[[], Iterable[Part]]
    trains: bool = False  # If true, the parts alias memory that the optimizer updates.
    # If ranks divide the tensor, this rank's parts fill this region. Otherwise any rank can give all of it.
    box: Region | None = None
    is_primary: bool = True  # Of the ranks that hold the same region, one saves it.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def own_part(self) -> "TensorEntry":
        """Returns the entry that writes this rank's region as a tensor by itself."""
        shape = self.box.shape if self.box and self.box.numel < math.prod(self.shape) else self.shape
        return TensorEntry(shape, self.dtype, self.parts, self.trains)


# This maps each file's name to its tensors.
TensorFiles = dict[str, dict[str, TensorEntry]]


def entry_of(tensor: Tensor, dtype: torch.dtype | None = None, *, trains: bool = False) -> TensorEntry:
    """Returns the entry that writes a whole tensor."""
    return TensorEntry(tensor.shape, dtype or tensor.dtype, lambda: [tensor.detach()], trains)


def entry_of_shard(piece: Shard, dtype: torch.dtype, parts: Sequence[Part] | None = None) -> TensorEntry:
    """Returns the entry that writes a rank's shard, or that writes `parts` in the shard's position."""
    held = [] if piece.values is None else parts or [piece.values]
    return TensorEntry(
        piece.shape, dtype, lambda: held, piece.trains, piece.box, piece.is_primary and bool(held)
    )


def split_into_files(entries: Mapping[str, TensorEntry], stem: str, shard_bytes: int) -> TensorFiles:
    """Splits tensors, in order, into files of at most `shard_bytes`, named as transformers names them."""
    shards: list[dict[str, TensorEntry]] = []
    remaining = 0
    for name, entry in entries.items():
        if not shards or entry.nbytes > remaining:
            shards.append({})
            remaining = shard_bytes
        shards[-1][name] = entry
        remaining -= entry.nbytes
    if len(shards) == 1:
        return {f"{stem}.safetensors": shards[0]}
    return {f"{stem}-{n:05d}-of-{len(shards):05d}.safetensors": held for n, held in enumerate(shards, 1)}


def size_of(files: TensorFiles) -> int:
    """Returns the bytes of tensor data in the files."""
    return sum(entry.nbytes for entries in files.values() for entry in entries.values())


def in_file_order(entries: Mapping[str, TensorEntry]) -> dict[str, TensorEntry]:
    """Keeps the tensors' order unless it misaligns one. Then wide dtypes come first, which aligns all."""
    starts = accumulate((entry.nbytes for entry in entries.values()), initial=0)
    if any(start % entry.dtype.itemsize for start, entry in zip(starts, entries.values(), strict=False)):
        return dict(sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize))
    return dict(entries)


def require_space(folder: Path, needed: int) -> None:
    """Fails as a write would, but before the disk is filled."""
    if (free := free_bytes(folder)) < needed:
        raise OSError(
            errno.ENOSPC, f"{needed / 2**30:.2f} GiB are needed and {free / 2**30:.2f} GiB are free"
        )


def write_files(folder: Path, files: TensorFiles, on_copied: Callable[[], None] = lambda: None) -> None:
    """Writes new files from this process alone, and flushes them to the disk.

    `on_copied` is called as soon as the trained tensors may change again.
    """
    trained = sum(entry.trains for entries in files.values() for entry in entries.values())

    def after(file: BinaryIO, entry: TensorEntry) -> None:
        nonlocal trained
        trained -= entry.trains
        if entry.trains and not trained:
            on_copied()
        if not trained and entry.nbytes >= BUFFER_BYTES:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # This starts the write-back.

    if not trained:
        on_copied()
    # Flushing waits for the disk, so it is left until the trained tensors of all files have been copied.
    with ExitStack() as stack:
        written = []
        for name, entries in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)  # A store shows no empty folder.
            written.append(stack.enter_context((folder / name).open("xb")))
            write_tensors(written[-1], entries, partial(after, written[-1]))
        for file in written:
            os.fsync(file.fileno())
            heartbeat.beat()


def write_tensors(
    file: BinaryIO,
    entries: Mapping[str, TensorEntry],
    on_written: Callable[[TensorEntry], None] = lambda _: None,
) -> None:
    """Writes the contents of one safetensors file. Each entry's parts are fetched once, `in_file_order`."""
    entries, buffer = in_file_order(entries), HostBuffer()
    file.write(_header(entries))
    for name, entry in entries.items():
        size = 0
        for held in entry.parts():
            part = held.read() if isinstance(held, SplitMaster) else held
            for block in Region.whole(part.shape).blocks(BUFFER_BYTES // entry.dtype.itemsize):
                values = buffer.on_host(block.of(part), entry.dtype)
                if entry.trains and entry.dtype.is_floating_point:
                    require_finite(name, values)
                size += file.write(bytes_of(values).numpy().data)
                heartbeat.beat()
        if size != entry.nbytes:
            raise RuntimeError(f"{name} does not have the shape {list(entry.shape)} that it is stored as")
        on_written(entry)
    file.flush()


class HostBuffer:
    """`BUFFER_BYTES` of host memory, which is pinned once a tensor on a GPU passes through it."""

    def __init__(self) -> None:
        self._bytes, self._is_pinned = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu"), False

    def view(self, shape: Sequence[int], dtype: torch.dtype, offset: int = 0) -> Tensor:
        """Views the buffer as a tensor that starts after `offset` elements."""
        return self._bytes.view(dtype)[offset : offset + math.prod(shape)].view(tuple(shape))

    def on_host(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """Returns the values contiguous, on the host and in `dtype`. They last until the next call."""
        if tensor.is_cuda:
            if not self._is_pinned:
                self._bytes, self._is_pinned = self._bytes.pin_memory(), True
            tensor = tensor.to(dtype)  # The device is far quicker than the host at transposing and casting.
        elif tensor.dtype == dtype and tensor.is_contiguous():
            return tensor
        return self.view(tensor.shape, dtype).copy_(tensor)


def bytes_of(tensor: Tensor) -> Tensor:
    """Views a contiguous tensor as a vector of bytes."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def require_finite(name: str, tensor: Tensor) -> None:
    """Refuses to save a tensor that has NaN or infinity."""
    # Both extremes are NaN if any value is, and finding them needs no copy of the tensor.
    if tensor.numel() and not all(math.isfinite(extreme) for extreme in tensor.aminmax()):
        raise TigonError(
            f"{name} is not finite as {tensor.dtype} after training, so nothing is saved. "
            "The run diverged: lower learning_rate."
        )


def _header(entries: Mapping[str, TensorEntry]) -> bytes:
    fields: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, entry in entries.items():
        start, end = end, end + entry.nbytes
        fields[name] = {
            "dtype": _DTYPE_NAMES[entry.dtype],
            "shape": list(entry.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
