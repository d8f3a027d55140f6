"""Moves what blocks keep for the backward pass to host memory and back, while other blocks compute.

A block's tensors leave during the next block's forward pass, and return during that block's backward pass.
Their device memory is freed only after the compute stream has waited for the copy, so the allocator needs no
events, and the peak does not depend on how far the host runs ahead.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from tigon.errors import TigonError

_CGROUP = Path("/sys/fs/cgroup")
_HOST_MARGIN_BYTES = 2**29
_NO_HOST_MEMORY = (
    "The host has too little memory for offloading. Train fewer parameters, or use smaller batches."
)


def host_buffer(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    # Past this the system would kill the process rather than fail the allocation.
    if size * dtype.itemsize + _HOST_MARGIN_BYTES > _free_host_bytes():
        raise TigonError(_NO_HOST_MEMORY)
    try:
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    except RuntimeError as error:
        raise TigonError(_NO_HOST_MEMORY) from error


def _free_host_bytes() -> int:
    free: int = psutil.virtual_memory().available
    try:
        limit = int((_CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(free, limit - int(used["anon"]) - int(used["shmem"]))
    except (OSError, ValueError, KeyError):  # There is no container, or it has no limit.
        return free


def new_stream(device: torch.device) -> Any:
    """On the CPU, one that runs everything at once."""
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


class _Kept:
    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.host = self.tensor


class _Block:
    def __init__(self, previous: "_Block | None") -> None:
        self.previous = previous
        # Autograd alone holds them, and so frees each when its gradient is done.
        self.kept: weakref.WeakValueDictionary[object, _Kept] = weakref.WeakValueDictionary()
        self.arriving: list[_Kept] = []
        self.arrived: Any = None
        self.is_away = False


class ActivationOffload:
    def __init__(self, device: torch.device, smallest_bytes: int = 2**20) -> None:
        self._device = device
        self._smallest_bytes = smallest_bytes
        self._backend: Any = torch.get_device_module(device)
        self._stream = new_stream(device)
        # All copies are on one stream, so each micro-batch can write over the last one's buffers.
        self._buffers: list[Tensor] = []
        self._used = 0
        self._last: _Block | None = None

    @contextmanager
    def block(self) -> Iterator[None]:
        previous, block = self._last, _Block(self._last)
        leaving = self._send(previous) if previous else []
        try:
            with torch.autograd.graph.saved_tensors_hooks(
                lambda tensor: self._pack(block, tensor), self._unpack
            ):
                yield
        finally:
            self._compute.wait_stream(self._stream)
        for kept in leaving:
            kept.tensor = None
        self._last = block

    def finish(self) -> None:
        """After the backward pass."""
        self._compute.wait_stream(self._stream)
        self._last, self._used = None, 0

    @property
    def _compute(self) -> Any:
        return self._backend.current_stream(self._device)

    def _pack(self, block: _Block, tensor: Tensor) -> Tensor | tuple[_Block, _Kept]:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        if is_weight or tensor.nbytes < self._smallest_bytes or not tensor.is_contiguous():
            return tensor.detach()
        return block, block.kept.setdefault((tensor.data_ptr(), tensor.shape, tensor.dtype), _Kept(tensor))

    def _unpack(self, packed: Tensor | tuple[_Block, _Kept]) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        block, kept = packed
        self._fetch(block)
        if block.arriving:
            self._compute.wait_event(block.arrived)
            block.arriving = []
        if block.previous is not None:
            self._fetch(block.previous)
        assert kept.tensor is not None
        return kept.tensor

    def _send(self, block: _Block) -> list[_Kept]:
        leaving = list(block.kept.values())
        self._stream.wait_stream(self._compute)
        with self._backend.stream(self._stream):
            for kept in leaving:
                assert kept.tensor is not None
                kept.host = self._next_buffer(kept.tensor).copy_(kept.tensor, non_blocking=True)
        block.is_away = True
        return leaving

    def _fetch(self, block: _Block) -> None:
        if not block.is_away:
            return
        block.is_away, block.arriving = False, list(block.kept.values())
        places = [torch.empty_like(kept.host, device=self._device) for kept in block.arriving]
        self._stream.wait_stream(self._compute)
        with self._backend.stream(self._stream):
            for kept, place in zip(block.arriving, places, strict=True):
                kept.tensor = place.copy_(kept.host, non_blocking=True)
        block.arrived = self._stream.record_event()

    def _next_buffer(self, like: Tensor) -> Tensor:
        index, self._used = self._used, self._used + 1
        if index == len(self._buffers) or len(self._buffers[index]) < like.nbytes:
            # torch pins in powers of two in any case.
            size = 1 << (like.nbytes - 1).bit_length()
            self._buffers[index : index + 1] = [host_buffer(size, torch.uint8, self._device)]
        return self._buffers[index][: like.nbytes].view(like.dtype).view(like.shape)
