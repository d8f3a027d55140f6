"""CUDA graphs for a stack of blocks whose launches would take longer than its kernels.

A graph has static shapes, so rows are padded to one of a few capacities. The padding rows are zeros that form
a sample of their own, and nothing reads their results, so they add nothing to any gradient.

Under expert parallelism a pass is several graphs, and the host starts the collectives between them.
"""

import warnings
from collections import Counter
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from tigon.models.families import spec_of
from tigon.models.passes import Blocks
from tigon.ops import Boundaries
from tigon.ops.capture import PiecewiseGraph, capturing
from tigon.ops.function import Function, Gradients
from tigon.ops.library import kernels
from tigon.ops.sinks import GradientBuffer, buffers_of

_MIN_CU_SEQLENS = 32
_MEMORY_SHARE = 0.15  # Once graphs hold this share of the GPU's memory, no more are captured.
_ACTIVATIONS_PER_RESIDUAL = 20  # About twice what a block saves, in copies of its input.


def padded_rows(rows: int) -> int:
    """The padded number of rows: a multiple of 128, and from 1,024 on one of four to each doubling."""
    step = max(128, 1 << max(0, rows.bit_length() - 3))
    return -(-rows // step) * step


class CudaGraphRunner:
    """Runs the model's stacks of blocks by replaying CUDA graphs, which it captures as it meets new sizes.

    It needs parameters that never move, and gradients that go to buffers.
    """

    def __init__(self, model: PreTrainedModel, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._stacks: dict[nn.ModuleList, _StackState] = {}
        self._model = model
        self.held_bytes = 0

    @property
    def captured(self) -> int:
        """The number of sizes that have been captured, over all stacks."""
        return sum(len(stack.captures) for stack in self._stacks.values())

    def wants(self, stack: nn.ModuleList, rows: int) -> bool:
        """Whether so few rows leave this stack bound by its launches."""
        if stack not in self._stacks:
            self._stacks[stack] = _StackState(stack, max_graph_rows(self._model, stack))
        return 0 < rows <= self._stacks[stack].max_rows

    def run(
        self,
        stack: nn.ModuleList,
        blocks: Blocks,
        rows: Sequence[Tensor],
        boundaries: Boundaries,
        valid_rows: Tensor | None = None,
        dispatched_rows: int = 0,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Does what calling `blocks` does, by a replay if this size has been captured.

        If the blocks dispatch their tokens, they are made for `dispatched_rows`, and so is the graph.
        """
        state = self._stacks[stack]
        capacity = padded_rows(max(dispatched_rows, boundaries.tokens))
        if dispatched_rows not in (0, capacity):  # The ranks have not agreed to pad this micro-batch.
            return blocks(rows, boundaries, valid_rows)
        cu_seqlens_size = max(_MIN_CU_SEQLENS, 1 << len(boundaries.cu_seqlens).bit_length())
        needs_grad = [tensor.requires_grad for tensor in rows]
        needs_grad[0] = needs_grad[0] or bool(state.buffers)
        key = (capacity, cu_seqlens_size, *needs_grad, *(tensor.dtype for tensor in rows))
        state.times_seen[key] += 1
        # The first pass sets up libraries, which a capture may not do, and a rare size is not worth one.
        if state.times_seen[key] == 2 and self._has_memory(capacity * rows[0][0].nbytes * len(stack)):
            before = torch.cuda.memory_reserved(rows[0].device)
            capture = partial(capturing, self._stream, state.pool)
            captured = _Capture(blocks, rows, needs_grad, capacity, cu_seqlens_size, state.buffers, capture)
            if captured.reaches_every_buffer:
                state.captures[key] = captured
            else:
                state.max_rows = 0
                warnings.warn("Some gradients go through autograd, so CUDA graphs are off.", stacklevel=1)
            self.held_bytes += torch.cuda.memory_reserved(rows[0].device) - before
        if key not in state.captures:
            return blocks(rows, boundaries, valid_rows)
        captured = state.captures[key]
        first = rows[0] if rows[0].requires_grad == needs_grad[0] else rows[0].detach().requires_grad_()
        results = list(_Replay.call(captured, boundaries, valid_rows, first, *rows[1:]))
        return results[: len(captured.rows_out)], results[len(captured.rows_out) :]

    def _has_memory(self, residual_bytes: int) -> bool:
        """A capture can neither use the allocator's cache nor free it, and never gives its memory back."""
        device = self._stream.device
        needed = _ACTIVATIONS_PER_RESIDUAL * residual_bytes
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


class _StackState:
    """The graphs of one stack of blocks, and the most rows for which they pay."""

    def __init__(self, stack: nn.ModuleList, max_rows: float) -> None:
        self.buffers = buffers_of(stack.parameters())
        self.captures: dict[Hashable, _Capture] = {}
        self.times_seen: Counter[Hashable] = Counter()
        # One capture's backward pass ends before another's forward pass begins, so they can share memory.
        self.pool = torch.cuda.graph_pool_handle()
        # A replay would send the backward pass through frozen blocks that come before the trained ones.
        suits = not self.buffers or buffers_of(stack[0].parameters())
        self.max_rows = max_rows if suits else 0


def max_graph_rows(model: PreTrainedModel, stack: nn.ModuleList) -> float:
    """The most rows for which graphs pay in one of the model's stacks."""
    spec, stored = spec_of(model), sum(parameter.numel() for parameter in stack.parameters())
    dims, active = spec.dims(model.config), float(stored)
    for layer in stack if stack is spec.layers_of(model) else ():
        if (experts := spec.experts_of(layer)) is not None:
            # For each of its rows, a rank computes `top_k` experts, however many it holds.
            size, held = sum(each.numel() for each in experts.parameters()), len(next(experts.parameters()))
            active += size * (dims.top_k / held - 1)
    rows: float = kernels.cuda_graph_max_rows(len(stack), stored, active)
    return rows


class _Capture:
    """The graphs of one size: forward, and backward twice, to write the gradient buffers or add to them."""

    def __init__(
        self,
        blocks: Blocks,
        rows: Sequence[Tensor],
        needs_grad: Sequence[bool],
        capacity: int,
        cu_seqlens_size: int,
        buffers: Sequence[GradientBuffer],
        capture: Any,
    ) -> None:
        self.rows_in = [tensor.new_zeros(capacity, *tensor.shape[1:]) for tensor in rows]
        self.cu_seqlens = rows[0].new_zeros(cu_seqlens_size, dtype=torch.int32)
        self.valid_rows = self.cu_seqlens.new_zeros(1)
        self.forward = PiecewiseGraph()
        with capture(self.forward):
            leaves = [
                tensor.detach().requires_grad_(needed)
                for tensor, needed in zip(self.rows_in, needs_grad, strict=True)
            ]
            rows_out, others = blocks(
                leaves, Boundaries(self.cu_seqlens, capacity, capacity), self.valid_rows
            )
        outputs = [*rows_out, *others]
        self.rows_out = [tensor.detach() for tensor in rows_out]
        self.others = [tensor.detach() for tensor in others]
        self.grads_out = [torch.zeros_like(tensor) for tensor in outputs if any(needs_grad)]
        self.backward: dict[bool, tuple[PiecewiseGraph, list[Tensor | None]]] = {}
        self.buffers = buffers

        self.reaches_every_buffer = True
        written = [buffer.written for buffer in buffers]
        for adds in (False, True) if any(needs_grad) else ():
            for buffer in buffers:
                buffer.written = adds
            graph = PiecewiseGraph()
            # Only the thread that began a capture can interrupt it.
            with capture(graph), torch.autograd.set_multithreading_enabled(not self.forward.has_host_calls):
                wanted = [leaf for leaf in leaves if leaf.requires_grad]
                found = iter(torch.autograd.grad(outputs, wanted, self.grads_out, retain_graph=not adds))
            self.backward[adds] = graph, [next(found) if needed else None for needed in needs_grad]
            self.reaches_every_buffer &= all(buffer.written for buffer in buffers)
        for buffer, before in zip(buffers, written, strict=True):
            buffer.written = before


def _copy_padded(static: Tensor, values: Tensor, rest: int = 0) -> None:
    static[: len(values)].copy_(values)
    if len(values) < len(static):
        static[len(values) :].fill_(rest)


class _Replay(Function):
    """Copies its inputs into a capture's static tensors, and replays the graph in each direction."""

    @staticmethod
    def forward(
        ctx: Any, captured: _Capture, boundaries: Boundaries, valid_rows: Tensor | None, *rows: Tensor
    ) -> Any:
        for static, values in zip(captured.rows_in, rows, strict=True):
            _copy_padded(static, values)
        _copy_padded(captured.cu_seqlens, boundaries.cu_seqlens, rest=len(captured.rows_in[0]))
        captured.valid_rows.copy_(boundaries.cu_seqlens[-1:] if valid_rows is None else valid_rows)
        captured.forward.replay()
        ctx.captured, ctx.count = captured, boundaries.tokens
        return *(tensor[: ctx.count] for tensor in captured.rows_out), *(
            tensor.detach() for tensor in captured.others
        )

    @staticmethod
    def backward(ctx: Any, *grads_out: Tensor) -> Gradients:
        captured: _Capture = ctx.captured
        for static, values in zip(captured.grads_out, grads_out, strict=True):
            _copy_padded(static, values)
        graph, grads_in = captured.backward[any(buffer.written for buffer in captured.buffers)]
        graph.replay()
        for buffer in captured.buffers:
            buffer.written = True
        return None, None, None, *(None if grad is None else grad[: ctx.count] for grad in grads_in)
