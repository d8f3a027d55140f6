"""Activation offloading: moves blocks' saved tensors to host memory and back while other blocks compute.

A block's tensors are copied out during the forward passes of the next few blocks, its window, and back during
their backward passes. Their device memory is freed only after the compute stream has waited for the copy, so
the allocator needs no events, and the peak does not depend on how far the host runs ahead.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil
import torch
from torch import Tensor, nn

from tigon.errors import TigonError
from tigon.runtime.timing import time_calls

_CGROUP = Path("/sys/fs/cgroup")
_HOST_MARGIN_BYTES = 2**29
_PAGE_BYTES = 2**26  # torch pins memory in powers of two, so a buffer for each tensor would waste up to half.
_HOST_ALIGNMENT = 512
_NO_HOST_MEMORY = (
    "The host has too little memory for offloading. Train fewer parameters, or use smaller batches."
)


def host_buffer(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Allocates host memory that is pinned for `device`, or raises if the host has too little."""
    # Past this the system would kill the process rather than fail the allocation.
    if size * dtype.itemsize + _HOST_MARGIN_BYTES > free_host_bytes():
        raise TigonError(_NO_HOST_MEMORY)
    try:
        return torch.empty(size, dtype=dtype, device="cpu", pin_memory=device.type == "cuda")
    except RuntimeError as error:
        raise TigonError(_NO_HOST_MEMORY) from error


def free_host_bytes() -> int:
    """Returns the host memory that this process can still take, within its container's limit."""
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


def host_link_bandwidth(device: torch.device) -> float:
    """Measures the bytes a second that a GPU copies to pinned memory, which its slot may limit."""
    host = host_buffer(_PAGE_BYTES, torch.uint8, device)
    copy = partial(host.copy_, torch.empty_like(host, device=device), non_blocking=True)
    return _PAGE_BYTES / median(time_calls([copy] * 5, device)[0])


class _SavedTensor:
    """A tensor that autograd has saved. While it is offloaded, `tensor` is None and `host` has its bytes."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self.host: list[Tensor] = []

    def parts(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Pairs each range of the tensor's bytes with its place on the host."""
        assert self.tensor is not None
        on_device = self.tensor.view(-1).view(torch.uint8).split([len(part) for part in self.host])
        return zip(on_device, self.host, strict=True)


class _Block:
    """The saved tensors of one block's forward pass."""

    def __init__(self, window: int) -> None:
        self.window = window
        # Autograd alone holds them, and so frees each when its gradient is done.
        self.saved: weakref.WeakValueDictionary[object, _SavedTensor] = weakref.WeakValueDictionary()
        self.is_offloaded = False
        self.copied: Any = None  # The event after the copies that the compute stream has yet to wait for.
        self.copying: list[_SavedTensor] = []  # Their tensors, which must not be freed until then.
        self.freed: list[_Block] = []  # The earlier blocks whose window ended with this one.


class ActivationOffload:
    """Offloads the saved tensors of at least `smallest_bytes`, for one micro-batch at a time."""

    def __init__(self, device: torch.device, smallest_bytes: int = 2**20) -> None:
        self._device = device
        self._smallest_bytes = smallest_bytes
        self._backend: Any = torch.get_device_module(device)
        self._stream = new_stream(device)
        # All copies are on one stream, so each micro-batch can write over the last one's pages.
        self._pages: list[Tensor] = []
        self._used_bytes = 0
        self._blocks: list[_Block] = []

    def reserve(self, host_bytes: int) -> None:
        """Pins host memory until it holds that much, or raises if the host has too little."""
        while len(self._pages) * _PAGE_BYTES < host_bytes:
            self._pages.append(host_buffer(_PAGE_BYTES, torch.uint8, self._device))

    @contextmanager
    def block(self, window: int = 1) -> Iterator[None]:
        """Wraps a block's forward pass. Its tensors leave during the next `window` blocks, or with 0 stay."""
        if self._blocks and self._blocks[-1].window:
            self._offload(self._blocks[-1])
        block = _Block(window)
        with torch.autograd.graph.saved_tensors_hooks(partial(self._pack, block), self._unpack):
            yield
        for distance, earlier in enumerate(reversed(self._blocks), 1):
            if earlier.window == distance:
                for saved in self._wait_for(earlier):
                    saved.tensor = None
                earlier.is_offloaded = True
                block.freed.append(earlier)
        self._blocks.append(block)

    def finish(self) -> None:
        """Call this after the micro-batch's backward pass, to reuse the host memory."""
        self._compute.wait_stream(self._stream)
        self._blocks, self._used_bytes = [], 0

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
        self._wait_for(block)
        while block.freed:
            self._prefetch(block.freed.pop(0))
        assert saved.tensor is not None
        return saved.tensor

    def _offload(self, block: _Block) -> None:
        block.copying = list(block.saved.values())
        for saved in block.copying:
            saved.host = self._next_host_bytes(saved.shape.numel() * saved.dtype.itemsize)
        self._copy(block, [(host, part) for saved in block.copying for part, host in saved.parts()])

    def _prefetch(self, block: _Block) -> None:
        if not block.is_offloaded:
            return
        block.is_offloaded, block.copying = False, list(block.saved.values())
        for saved in block.copying:
            saved.tensor = torch.empty(saved.shape, dtype=saved.dtype, device=self._device)
        self._copy(block, [pair for saved in block.copying for pair in saved.parts()])

    def _copy(self, block: _Block, targets_and_sources: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._stream.wait_stream(self._compute)
        with self._backend.stream(self._stream):
            for target, source in targets_and_sources:
                target.copy_(source, non_blocking=True)
        block.copied = self._stream.record_event()

    def _wait_for(self, block: _Block) -> list[_SavedTensor]:
        """Makes the compute stream wait for the block's copies, and returns their tensors."""
        copying, block.copying = block.copying, []
        if copying:
            self._compute.wait_event(block.copied)
        return copying

    def _next_host_bytes(self, count: int) -> list[Tensor]:
        """Returns the next `count` bytes of the pages, as a part of each page that they lie in."""
        first, end = self._used_bytes, self._used_bytes + count
        self._used_bytes = end + -end % _HOST_ALIGNMENT
        self.reserve(end)
        starts = range(first - first % _PAGE_BYTES, end, _PAGE_BYTES)
        return [self._pages[start // _PAGE_BYTES][max(0, first - start) : end - start] for start in starts]
