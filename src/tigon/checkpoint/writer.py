"""The checkpoint writer: every rank writes its own shards into shared safetensors files.

All data passes through one small buffer, whereas the safetensors library's writer needs a whole file in
memory.
"""

import errno
import json
import math
import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from tigon.checkpoint.parallel_write import Destination, PartWriter, merge_fragments, write_at
from tigon.errors import TigonError
from tigon.optim.master_weights import SplitMaster
from tigon.parallel.shards import Region, Shard
from tigon.runtime import heartbeat
from tigon.runtime.host_group import SINGLE_PROCESS, HostGroup

BUFFER_BYTES = 2**23

Part = Tensor | SplitMaster

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int32: "I32",
    torch.uint8: "U8",
}


@dataclass(frozen=True)
class TensorEntry:
    """One tensor to write, whose values are fetched only when its turn comes."""

    shape: Sequence[int]
    dtype: torch.dtype
    # This returns the values in order, on any device and in any layout and dtype.
    parts: Callable[[], Sequence[Part]]
    trains: bool = False  # If true, the parts alias memory that the optimizer updates.
    box: Region | None = None  # This is the region that the parts fill, if not the whole tensor.
    is_local: bool | None = None  # This rank writes the parts if true. By default rank 0 does.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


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


def write_files(
    folder: Path,
    files: TensorFiles,
    on_copied: Callable[[], None] = lambda: None,
    host_group: HostGroup = SINGLE_PROCESS,
) -> None:
    """Writes the files collectively. Their contents do not depend on how the model is sharded.

    It returns only once every byte of every tensor is in the folder that rank 0 sees. `on_copied` is called
    as soon as this rank's trained tensors may change again.
    """
    fragment_files = [folder / f".fragments-{rank}" for rank in range(host_group.size) if host_group.size > 1]

    def write_local_shards() -> tuple[Mapping[str, int], Mapping[str, list[list[int]]]]:
        with ExitStack() as stack:
            fragments = (
                stack.enter_context(fragment_files[host_group.rank].open("xb")) if fragment_files else None
            )
            descriptors = {
                name: stack.enter_context(_open_synced(folder / name, os.O_WRONLY)) for name in files
            }
            write_parts(descriptors, files, on_copied, host_group.is_rank0, writer := PartWriter(fragments))
        return writer.sizes, writer.spans

    def finish_assigned_files() -> None:
        for name in list(files)[host_group.rank :: host_group.size]:
            if (missing := size_of({name: files[name]}) - sum(sizes.get(name, 0) for sizes, _ in parts)) > 0:
                raise OSError(errno.EIO, f"no rank has written {missing} of the bytes of {name}")
            # Opening it anew makes an NFS client see what the others wrote before they closed it.
            with _open_synced(folder / name, os.O_RDWR) as descriptor:
                for path, (_, spans) in zip(fragment_files, parts, strict=False):
                    if name in spans:
                        with path.open("rb") as fragments:
                            merge_fragments(descriptor, fragments, spans[name])
                write_at(descriptor, 0, memoryview(_header_and_offsets(files[name])[0]))

    def remove_fragments() -> None:
        for path in fragment_files:
            path.unlink()  # This fails if a rank has written in another folder of the same name.

    host_group.run_on_rank0(partial(_create, folder, files))
    parts = host_group.run_on_all(write_local_shards)
    host_group.run_on_all(finish_assigned_files)
    host_group.run_on_rank0(remove_fragments)


def write_parts(
    descriptors: Mapping[str, int],
    files: TensorFiles,
    on_copied: Callable[[], None],
    is_rank0: bool,
    writer: PartWriter | None = None,
) -> None:
    """Writes this rank's tensors to open files: first the trained ones, then `on_copied`, then the rest."""
    buffer = torch.empty(BUFFER_BYTES, dtype=torch.uint8, device="cpu")
    writer = writer or PartWriter()
    offsets = {file_name: _header_and_offsets(entries)[1] for file_name, entries in files.items()}
    for trains in (True, False):
        for file_name, entries in files.items():
            for name, entry in entries.items():
                if entry.trains == trains and (is_rank0 if entry.is_local is None else entry.is_local):
                    place = file_name, descriptors[file_name], offsets[file_name][name]
                    box = entry.box or Region.whole(entry.shape)
                    buffer = _write_entry(
                        name, entry, writer.destinations(*place, box, entry.dtype.itemsize), buffer
                    )
        if trains:
            on_copied()


def _create(folder: Path, files: TensorFiles) -> None:
    if (free := shutil.disk_usage(folder).free) < (needed := size_of(files)):
        raise OSError(
            errno.ENOSPC, f"{needed / 2**30:.2f} GiB are needed and {free / 2**30:.2f} GiB are free"
        )
    for name, entries in files.items():
        with (folder / name).open("wb") as file:
            file.truncate(len(_header_and_offsets(entries)[0]) + size_of({name: entries}))


@contextmanager
def _open_synced(path: Path, flags: int) -> Iterator[int]:
    """Yields a file's descriptor, and then flushes what was written to the disk."""
    descriptor = os.open(path, flags)
    try:
        yield descriptor
        os.fsync(descriptor)
        heartbeat.beat()
    finally:
        os.close(descriptor)


def require_finite(name: str, tensor: Tensor) -> None:
    """Refuses to save a tensor that has NaN or infinity."""
    # Both extremes are NaN if any value is, and finding them needs no copy of the tensor.
    if tensor.numel() and not all(math.isfinite(extreme) for extreme in tensor.aminmax()):
        raise TigonError(
            f"{name} is not finite as {tensor.dtype} after training, so nothing is saved. "
            "The run diverged: lower learning_rate."
        )


def _header_and_offsets(entries: Mapping[str, TensorEntry]) -> tuple[bytes, dict[str, int]]:
    """Returns a file's header and each tensor's offset. Wide dtypes come first, which aligns every tensor."""
    header_fields: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for name, entry in sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[name], end = end, end + entry.nbytes
        header_fields[name] = {
            "dtype": _DTYPE_NAMES[entry.dtype],
            "shape": list(entry.shape),
            "data_offsets": [starts[name], end],
        }
    text = json.dumps(header_fields, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return header, {name: len(header) + start for name, start in starts.items()}


def _write_entry(
    name: str, entry: TensorEntry, destinations: Iterator[Destination], buffer: Tensor
) -> Tensor:
    """Writes one tensor through the buffer. It returns the buffer, which it pins at the first GPU tensor."""
    destination, filled = next(destinations, None), 0
    for held in entry.parts():
        part = held.read() if isinstance(held, SplitMaster) else held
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
            data = raw.numpy().data
            while data and destination:
                size, write = destination
                piece, data = data[: size - filled], data[size - filled :]
                write(filled, piece)
                if (filled := filled + len(piece)) == size:
                    destination, filled = next(destinations, None), 0
            heartbeat.beat()
            if data:
                raise RuntimeError(f"{name} has more values than its shape {list(entry.shape)} holds")
    if destination:
        raise RuntimeError(f"{name} does not have the shape {list(entry.shape)} that it is stored as")
    return buffer


def _chunks(tensor: Tensor, max_elements: int) -> Iterator[Tensor]:
    """Yields views of at most `max_elements` elements, in row-major order."""
    if tensor.numel() <= max_elements:
        yield tensor
    elif rows := max_elements // tensor[0].numel():
        yield from tensor.split(rows)
    else:
        for row in tensor:
            yield from _chunks(row, max_elements)
