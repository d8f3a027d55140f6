"""AdamW with its moments and master weights in host memory.

The state passes through the device a page at a time, on three streams, so that both directions of the bus
stay busy. Blocks come last and in order, so the next step's forward pass runs close behind the update.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tigon.ops.library import kernels
from tigon.optim.adamw import STATE_KINDS, AdamW, ParameterState
from tigon.optim.master_weights import start_from
from tigon.optim.state_size import OFFLOAD_STREAMS, PAGE_ELEMENTS
from tigon.runtime.offload import host_buffer, new_stream

_ALIGNMENT = 128  # elements


class _Piece(NamedTuple):
    parameter: int
    in_parameter: slice
    in_page: slice
    number: int


@dataclass
class _Page:
    pieces: list[_Piece] = field(default_factory=list)
    used: int = 0
    host: list[Tensor] = field(default_factory=list)  # both moments, and the masters if there are any
    updated: Any = None


class HostAdamW(AdamW):
    def __init__(
        self, *arguments: Any, blocks: Sequence[nn.Module], page: int = PAGE_ELEMENTS, **options: Any
    ) -> None:
        self._blocks, self._page_size = blocks, page
        super().__init__(*arguments, **options)

    def state(self) -> dict[Tensor, ParameterState]:
        states = {parameter: ParameterState({}, []) for parameter in self.parameters}
        for page in self._pages:
            for piece in page.pieces:
                state = states[self.parameters[piece.parameter]]
                state.updates.append(self._steps[piece.number])
                kinds = STATE_KINDS[: 2 + self._has_master[piece.parameter]]
                for kind, held in zip(kinds, page.host, strict=False):
                    state.values.setdefault(kind, []).append(held[piece.in_page])
        return states

    def wait_for_update(self, module: nn.Module | None = None) -> None:
        self._wait_for(len(self._pages) if module is None else self._pages_until[module])

    def wait_for_update_outside_blocks(self) -> None:
        self._wait_for(self._pages_before_blocks)

    def _make_state(self, starts: Sequence[Tensor | None]) -> None:
        self._device, dtype = self.parameters[0].device, self.gradients[0].tensor.dtype
        self._backend: Any = torch.get_device_module(self._device)
        self._steps, self._seeds = self._counters(self._lay_out())
        for parameter, start in zip(self.parameters, starts, strict=True):
            if start is not None:
                start_from(start, parameter)
        self._has_master = [start is not None for start in starts]
        kinds = 2 + any(self._has_master)
        for page in self._pages:
            page.host = [host_buffer(page.used, dtype, self._device).zero_() for _ in range(kinds)]
            for piece in page.pieces:
                if (start := starts[piece.parameter]) is not None:
                    page.host[2][piece.in_page] = start.flatten()[piece.in_parameter].float()
        size = max(page.used for page in self._pages)
        self._lanes = [
            (new_stream(self._device), torch.empty(kinds, size, dtype=dtype, device=self._device))
            for _ in range(OFFLOAD_STREAMS)
        ]
        for stream, staged in self._lanes if self._device.type == "cuda" else ():
            staged.record_stream(stream)  # The last copies out may outlive this object.
        self._waited = len(self._pages)

    def _lay_out(self) -> int:
        """Fills the pages, and returns the number of pieces."""
        index_of = {parameter: index for index, parameter in enumerate(self.parameters)}
        within = {b: [index_of.pop(p) for p in b.parameters() if p in index_of] for b in self._blocks}
        self._pages = [_Page()]
        count = 0

        def place(indices: Sequence[int]) -> int:
            nonlocal count
            for index in indices:
                first, end = 0, self.parameters[index].numel()
                while first < end:
                    if self._pages[-1].used == self._page_size:
                        self._pages.append(_Page())
                    page = self._pages[-1]
                    size = min(end - first, self._page_size - page.used)
                    page.pieces.append(
                        _Piece(index, slice(first, first + size), slice(page.used, page.used + size), count)
                    )
                    page.used += size + -size % _ALIGNMENT
                    first, count = first + size, count + 1
            return len(self._pages)

        self._pages_before_blocks = place(list(index_of.values()))
        self._pages_until = {block: place(indices) for block, indices in within.items()}
        return count

    def _update(self, norm: Tensor, reached: Sequence[int], lr_factor: float, copies: object) -> None:
        """Pages cut across the weights' rows, so it writes no FP8 copy."""
        self.wait_for_update()
        self._norm, wanted = norm, set(reached)  # The lanes read it after the caller has let it go.
        for stream, _ in self._lanes:
            stream.wait_stream(self._backend.current_stream(self._device))
        for number, page in enumerate(self._pages):
            stream, staged = self._lanes[number % OFFLOAD_STREAMS]
            pieces = [piece for piece in page.pieces if piece.parameter in wanted]
            pairs = list(zip(staged[:, : page.used], page.host, strict=True)) if pieces else []
            with self._backend.stream(stream):
                for on_device, on_host in pairs:
                    on_device.copy_(on_host, non_blocking=True)
                self._update_pieces(pieces, staged, lr_factor)
                page.updated = stream.record_event()
                for on_device, on_host in pairs:
                    on_host.copy_(on_device, non_blocking=True)
        self._waited = 0

    def _update_pieces(self, pieces: Sequence[_Piece], staged: Tensor, lr_factor: float) -> None:
        kernels.adamw_step(
            self._norm,
            [self.parameters[piece.parameter].view(-1)[piece.in_parameter] for piece in pieces],
            [self.gradients[piece.parameter].tensor.view(-1)[piece.in_parameter] for piece in pieces],
            *([row[piece.in_page] for piece in pieces] for row in staged[:2]),
            [staged[2 : 2 + self._has_master[piece.parameter], piece.in_page].flatten() for piece in pieces],
            [self._steps[piece.number] for piece in pieces],
            [self._rates[piece.parameter] * lr_factor for piece in pieces],
            [self._decays[piece.parameter] for piece in pieces],
            [self._seeds[piece.number] for piece in pieces],
            *self._settings,
        )

    def _wait_for(self, pages: int) -> None:
        # Each lane keeps its order, so its last page stands for the earlier ones.
        for page in self._pages[max(self._waited, pages - OFFLOAD_STREAMS) : pages]:
            self._backend.current_stream(self._device).wait_event(page.updated)
        self._waited = max(self._waited, pages)
