"""Activation offloading: moves blocks' saved tensors to host memory and back while other blocks compute.

A block's tensors are copied out in the next block's forward pass, and back in that block's backward pass.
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
    """Allocates host memory that is pinned for `device`, or raises if the host has too little."""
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
    """Returns a new CUDA stream, or on the CPU a stand-in that runs everything at once."""
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


class _SavedTensor:
    """A tensor that autograd has saved. While it is offloaded, `tensor` is None and `host` has it."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.host = self.tensor


class _Block:
    """The saved tensors of one block's forward pass."""

    def __init__(self, previous: "_Block | None") -> None:
        self.previous = previous
        # Autograd alone holds them, and so frees each when its gradient is done.
        self.saved: weakref.WeakValueDictionary[object, _SavedTensor] = weakref.WeakValueDictionary()
        self.prefetching: list[_SavedTensor] = []
        self.prefetched: Any = None
        self.is_offloaded = False


class ActivationOffload:
    """Offloads the saved tensors of at least `smallest_bytes`, for one micro-batch at a time."""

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
        """Wraps a block's forward pass, and meanwhile offloads the tensors of the block before."""
        previous, block = self._last, _Block(self._last)
        offloading = self._offload(previous) if previous else []
        try:
            with torch.autograd.graph.saved_tensors_hooks(
                lambda tensor: self._pack(block, tensor), self._unpack
            ):
                yield
        finally:
            self._compute.wait_stream(self._stream)
        for saved in offloading:
            saved.tensor = None
        self._last = block

    def finish(self) -> None:
        """Call this after the micro-batch's backward pass, to reuse the host buffers."""
        self._compute.wait_stream(self._stream)
        self._last, self._used = None, 0

    @property
    def _compute(self) -> Any:
        return self._backend.current_stream(self._device)

    def _pack(self, block: _Block, tensor: Tensor) -> Tensor | tuple[_Block, _SavedTensor]:
        is_weight = isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter)
        if is_weight or tensor.nbytes < self._smallest_bytes or not tensor.is_contiguous():
            return tensor.detach()
        return block, block.saved.setdefault(
            (tensor.data_ptr(), tensor.shape, tensor.dtype), _SavedTensor(tensor)
        )

    def _unpack(self, packed: Tensor | tuple[_Block, _SavedTensor]) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        block, saved = packed
        self._prefetch(block)
        if block.prefetching:
            self._compute.wait_event(block.prefetched)
            block.prefetching = []
        if block.previous is not None:
            self._prefetch(block.previous)
        assert saved.tensor is not None
        return saved.tensor

    def _offload(self, block: _Block) -> list[_SavedTensor]:
        offloading = list(block.saved.values())
        self._stream.wait_stream(self._compute)
        with self._backend.stream(self._stream):
            for saved in offloading:
                assert saved.tensor is not None
                saved.host = self._next_buffer(saved.tensor).copy_(saved.tensor, non_blocking=True)
        block.is_offloaded = True
        return offloading

    def _prefetch(self, block: _Block) -> None:
        if not block.is_offloaded:
            return
        block.is_offloaded, block.prefetching = False, list(block.saved.values())
        targets = [torch.empty_like(saved.host, device=self._device) for saved in block.prefetching]
        self._stream.wait_stream(self._compute)
        with self._backend.stream(self._stream):
            for saved, target in zip(block.prefetching, targets, strict=True):
                saved.tensor = target.copy_(saved.host, non_blocking=True)
        block.prefetched = self._stream.record_event()

    def _next_buffer(self, like: Tensor) -> Tensor:
        index, self._used = self._used, self._used + 1
        if index == len(self._buffers) or len(self._buffers[index]) < like.nbytes:
            # torch pins in powers of two in any case.
            size = 1 << (like.nbytes - 1).bit_length()
            self._buffers[index : index + 1] = [host_buffer(size, torch.uint8, self._device)]
        return self._buffers[index][: like.nbytes].view(like.dtype).view(like.shape)
