"""CUDA graphs for a stack of blocks whose launches would take longer than its kernels.

A graph has fixed shapes, so rows are padded to one of a few capacities. The spare rows are zeros that form a
sample of their own, and nothing reads their results, so they add nothing to any gradient.
"""

import warnings
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tigon.models.passes import Blocks
from tigon.ops import Boundaries
from tigon.ops.capture import capturing
from tigon.ops.function import Function, Gradients
from tigon.ops.library import kernels
from tigon.ops.sinks import GradientBuffer, buffers_of

_FEWEST_STARTS = 32
_MEMORY_SHARE = 0.15  # of the GPU, after which no more are captured
_ACTIVATIONS_PER_STREAM = 20  # about twice what a block keeps, in copies of its input


def capacity_for(rows: int) -> int:
    """Multiples of 128, and from 1,024 on four to each doubling."""
    step = max(128, 1 << max(0, rows.bit_length() - 3))
    return -(-rows // step) * step


class Graphs:
    """Replays stacks of blocks. It needs parameters that never move, and gradients that go to buffers."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._stacks: dict[nn.ModuleList, _Stack] = {}
        self.held_bytes = 0

    @property
    def captured(self) -> int:
        return sum(len(stack.recordings) for stack in self._stacks.values())

    def wants(self, stack: nn.ModuleList, rows: int) -> bool:
        if stack not in self._stacks:
            self._stacks[stack] = _Stack(stack)
        return 0 < rows <= self._stacks[stack].most_rows

    def run(
        self,
        stack: nn.ModuleList,
        blocks: Blocks,
        rows: Sequence[Tensor],
        boundaries: Boundaries,
        live: Tensor | None = None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        state = self._stacks[stack]
        capacity = capacity_for(boundaries.tokens)
        starts = max(_FEWEST_STARTS, 1 << len(boundaries.starts).bit_length())
        needs = [tensor.requires_grad for tensor in rows]
        needs[0] = needs[0] or bool(state.buffers)
        key = (capacity, starts, *needs, *(tensor.dtype for tensor in rows))
        state.sightings[key] += 1
        # The first pass sets up libraries, which a capture may not do, and a rare size is not worth one.
        if state.sightings[key] == 2 and self._has_room(capacity * rows[0][0].nbytes * len(stack)):
            before = torch.cuda.memory_reserved(rows[0].device)
            capture = partial(capturing, self._stream, state.pool)
            captured = _Recording(blocks, rows, needs, capacity, starts, state.buffers, capture)
            if captured.reaches_every_buffer:
                state.recordings[key] = captured
            else:
                state.most_rows = 0
                warnings.warn("Some gradients go through autograd, so CUDA graphs are off.", stacklevel=1)
            self.held_bytes += torch.cuda.memory_reserved(rows[0].device) - before
        if key not in state.recordings:
            return blocks(rows, boundaries, live)
        recording = state.recordings[key]
        first = rows[0] if rows[0].requires_grad == needs[0] else rows[0].detach().requires_grad_()
        results = list(_Replay.call(recording, boundaries, live, first, *rows[1:]))
        return results[: len(recording.rows_out)], results[len(recording.rows_out) :]

    def _has_room(self, stream_bytes: int) -> bool:
        """A capture can neither use the allocator's cache nor free it, and never gives its memory back."""
        device = self._stream.device
        needed = _ACTIVATIONS_PER_STREAM * stream_bytes
        free, total = torch.cuda.mem_get_info(device)
        fits = self.held_bytes < _MEMORY_SHARE * total
        # The largest batch so far must still fit beside the graphs.
        fits = fits and torch.cuda.max_memory_allocated(device) + self.held_bytes + needed < total
        if fits and free < needed:
            torch.cuda.empty_cache()
            fits = torch.cuda.mem_get_info(device)[0] >= needed
        if not fits:
            warnings.warn(
                "There is no memory for more CUDA graphs, so new batch sizes run without.", stacklevel=1
            )
        return fits


class _Stack:
    def __init__(self, stack: nn.ModuleList) -> None:
        self.buffers = buffers_of(stack.parameters())
        self.recordings: dict[Hashable, _Recording] = {}
        self.sightings: Counter[Hashable] = Counter()
        # One recording's backward pass ends before another's forward pass begins, so they can share memory.
        self.pool = torch.cuda.graph_pool_handle()
        stored = sum(parameter.numel() for parameter in stack.parameters())
        # A replay would send the backward pass through frozen blocks that come before the trained ones.
        suits = not self.buffers or buffers_of(stack[0].parameters())
        active = stored - _idle_parameters(stack)
        self.most_rows: float = kernels.cuda_graph_max_rows(len(stack), stored, active) if suits else 0


def _idle_parameters(stack: nn.ModuleList) -> float:
    """Those of the experts that a row does not choose."""
    modules: Iterator[Any] = stack.modules()
    return sum(
        (1 - mixture.gate.top_k / len(mixture.gate.weight)) * parameter.numel()
        for mixture in modules
        if hasattr(mixture, "experts")
        for parameter in mixture.experts.parameters()
    )


class _Recording:
    """One capacity's graphs: forward, and backward twice, to write the gradient buffers or to add to them."""

    def __init__(
        self,
        blocks: Blocks,
        rows: Sequence[Tensor],
        needs: Sequence[bool],
        capacity: int,
        starts: int,
        buffers: Sequence[GradientBuffer],
        capture: Any,
    ) -> None:
        self.rows_in = [tensor.new_zeros(capacity, *tensor.shape[1:]) for tensor in rows]
        self.starts = rows[0].new_zeros(starts, dtype=torch.int32)
        self.live = self.starts.new_zeros(1)
        self.forward = torch.cuda.CUDAGraph()
        with capture(self.forward):
            leaves = [
                tensor.detach().requires_grad_(need) for tensor, need in zip(self.rows_in, needs, strict=True)
            ]
            rows_out, others = blocks(leaves, Boundaries(self.starts, capacity, capacity), self.live)
        outputs = [*rows_out, *others]
        self.rows_out = [tensor.detach() for tensor in rows_out]
        self.others = [tensor.detach() for tensor in others]
        self.grads_out = [torch.zeros_like(tensor) for tensor in outputs if any(needs)]
        self.backward: dict[bool, tuple[torch.cuda.CUDAGraph, list[Tensor | None]]] = {}
        self.buffers = buffers

        self.reaches_every_buffer = True
        written = [buffer.written for buffer in buffers]
        for adds in (False, True) if any(needs) else ():
            for buffer in buffers:
                buffer.written = adds
            graph = torch.cuda.CUDAGraph()
            with capture(graph):
                wanted = [leaf for leaf in leaves if leaf.requires_grad]
                found = iter(torch.autograd.grad(outputs, wanted, self.grads_out, retain_graph=not adds))
            self.backward[adds] = graph, [next(found) if need else None for need in needs]
            self.reaches_every_buffer &= all(buffer.written for buffer in buffers)
        for buffer, before in zip(buffers, written, strict=True):
            buffer.written = before


def _fill(fixed: Tensor, values: Tensor, rest: int = 0) -> None:
    fixed[: len(values)].copy_(values)
    if len(values) < len(fixed):
        fixed[len(values) :].fill_(rest)


class _Replay(Function):
    @staticmethod
    def forward(
        ctx: Any, recording: _Recording, boundaries: Boundaries, live: Tensor | None, *rows: Tensor
    ) -> Any:
        for fixed, values in zip(recording.rows_in, rows, strict=True):
            _fill(fixed, values)
        _fill(recording.starts, boundaries.starts, rest=len(recording.rows_in[0]))
        recording.live.copy_(boundaries.starts[-1:] if live is None else live)
        recording.forward.replay()
        ctx.recording, ctx.count = recording, boundaries.tokens
        return *(tensor[: ctx.count] for tensor in recording.rows_out), *(
            tensor.detach() for tensor in recording.others
        )

    @staticmethod
    def backward(ctx: Any, *grads_out: Tensor) -> Gradients:
        recording: _Recording = ctx.recording
        for fixed, values in zip(recording.grads_out, grads_out, strict=True):
            _fill(fixed, values)
        graph, grads_in = recording.backward[any(buffer.written for buffer in recording.buffers)]
        graph.replay()
        for buffer in recording.buffers:
            buffer.written = True
        return None, None, None, *(None if grad is None else grad[: ctx.count] for grad in grads_in)
