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


class _Segment(NamedTuple):
    """A run of one parameter's elements within one page."""

    parameter: int  # Its index in the optimizer.
    in_parameter: slice
    in_page: slice
    number: int  # The index of its step count and its seed.


@dataclass
class _Page:
    """The part of the state that is copied to the device and back at one time."""

    segments: list[_Segment] = field(default_factory=list)
    used: int = 0
    host: list[Tensor] = field(default_factory=list)  # Both moments, and the masters if there are any.
    updated: Any = None  # The event after its last update.


class OffloadedAdamW(AdamW):
    """An `AdamW` whose state is offloaded, in pages of `page` elements. It updates the `blocks` last."""

    def __init__(
        self, *arguments: Any, blocks: Sequence[nn.Module], page: int = PAGE_ELEMENTS, **options: Any
    ) -> None:
        self._blocks, self._page_size = blocks, page
        super().__init__(*arguments, **options)

    def state(self) -> dict[Tensor, ParameterState]:
        states = {parameter: ParameterState({}, []) for parameter in self.parameters}
        for page in self._pages:
            for segment in page.segments:
                state = states[self.parameters[segment.parameter]]
                state.updates.append(self._steps[segment.number])
                kinds = STATE_KINDS[: 2 + self._has_master[segment.parameter]]
                for kind, held in zip(kinds, page.host, strict=False):
                    state.values.setdefault(kind, []).append(held[segment.in_page])
        return states

    def wait_for_update(self, module: nn.Module | None = None) -> None:
        self._wait_for(len(self._pages) if module is None else self._pages_until[module])

    def wait_for_update_outside_blocks(self) -> None:
        self._wait_for(self._pages_before_blocks)

    def _make_state(self, masters: Sequence[Tensor | None]) -> None:
        self._device, dtype = self.parameters[0].device, self.gradients[0].tensor.dtype
        self._backend: Any = torch.get_device_module(self._device)
        self._steps, self._seeds = self._new_counters(self._assign_pages())
        for parameter, master in zip(self.parameters, masters, strict=True):
            if master is not None:
                start_from(master, parameter)
        self._has_master = [master is not None for master in masters]
        kinds = 2 + any(self._has_master)
        for page in self._pages:
            page.host = [host_buffer(page.used, dtype, self._device).zero_() for _ in range(kinds)]
            for segment in page.segments:
                if (master := masters[segment.parameter]) is not None:
                    page.host[2][segment.in_page] = master.flatten()[segment.in_parameter].float()
        size = max(page.used for page in self._pages)
        self._staging = [
            (new_stream(self._device), torch.empty(kinds, size, dtype=dtype, device=self._device))
            for _ in range(OFFLOAD_STREAMS)
        ]
        for stream, staged in self._staging if self._device.type == "cuda" else ():
            staged.record_stream(stream)  # The last copies out may outlive this object.
        self._waited = len(self._pages)

    def _assign_pages(self) -> int:
        """Fills the pages, and returns the number of segments."""
        index_of = {parameter: index for index, parameter in enumerate(self.parameters)}
        by_block = {b: [index_of.pop(p) for p in b.parameters() if p in index_of] for b in self._blocks}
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
                    page.segments.append(
                        _Segment(index, slice(first, first + size), slice(page.used, page.used + size), count)
                    )
                    page.used += size + -size % _ALIGNMENT
                    first, count = first + size, count + 1
            return len(self._pages)

        self._pages_before_blocks = place(list(index_of.values()))
        self._pages_until = {block: place(indices) for block, indices in by_block.items()}
        return count

    def _update(self, norm: Tensor, with_gradient: Sequence[int], lr_factor: float, copies: object) -> None:
        """Writes no FP8 copy, because pages cut across the weights' rows."""
        self.wait_for_update()
        self._norm, wanted = norm, set(with_gradient)  # The streams read it after the caller has dropped it.
        for stream, _ in self._staging:
            stream.wait_stream(self._backend.current_stream(self._device))
        for number, page in enumerate(self._pages):
            stream, staged = self._staging[number % OFFLOAD_STREAMS]
            segments = [segment for segment in page.segments if segment.parameter in wanted]
            pairs = list(zip(staged[:, : page.used], page.host, strict=True)) if segments else []
            with self._backend.stream(stream):
                for on_device, on_host in pairs:
                    on_device.copy_(on_host, non_blocking=True)
                self._update_segments(segments, staged, lr_factor)
                page.updated = stream.record_event()
                for on_device, on_host in pairs:
                    on_host.copy_(on_device, non_blocking=True)
        self._waited = 0

    def _update_segments(self, segments: Sequence[_Segment], staged: Tensor, lr_factor: float) -> None:
        kernels.adamw_step(
            self._norm,
            [self.parameters[segment.parameter].view(-1)[segment.in_parameter] for segment in segments],
            [self.gradients[segment.parameter].tensor.view(-1)[segment.in_parameter] for segment in segments],
            *([row[segment.in_page] for segment in segments] for row in staged[:2]),
            [
                staged[2 : 2 + self._has_master[segment.parameter], segment.in_page].flatten()
                for segment in segments
            ],
            self._steps,
            [segment.number for segment in segments],
            [self._rates[segment.parameter] * lr_factor for segment in segments],
            [self._decays[segment.parameter] for segment in segments],
            [self._seeds[segment.number] for segment in segments],
            *self._settings,
        )

    def _wait_for(self, pages: int) -> None:
        # Each stream keeps its order, so its last page stands for the earlier ones.
        for page in self._pages[max(self._waited, pages - OFFLOAD_STREAMS) : pages]:
            self._backend.current_stream(self._device).wait_event(page.updated)
        self._waited = max(self._waited, pages)
