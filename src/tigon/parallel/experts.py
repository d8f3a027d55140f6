"""Expert parallelism: tokens visit the ranks that hold their experts, and the results come back.

A token crosses to each other node once, and within a node to each rank once. Messages have their true sizes,
which the host waits for while the GPU serves the rank's own tokens. Guests then come in waves, so that one
travels while another is computed. The backward pass knows the sizes, and waits for nothing on the host.
"""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from tigon.ops.experts import GROUP_ALIGNMENT, Choices, Server
from tigon.ops.library import kernels

_WAVES = 2
_FIRST_ON_TICKET = 1  # csrc/kernels/address/address.h


class Hop:
    """One leg of the way, over a group whose ranks each lead to `experts` of them, through the `next` leg."""

    def __init__(self, group: ProcessGroup, experts: int, next: "Hop | None", device: torch.device) -> None:
        self.group, self.experts, self.next = group, experts, next
        # Between nodes, the work on this node's own tokens is long enough to hide the journey.
        self.waves = 1 if next else _WAVES
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(self, own: Server) -> Server:
        return _Exchange(self, self.next(own) if self.next else own)


class _Wave(NamedTuple):
    slots: slice  # of the rows that leave
    sent: list[int]
    received: list[int]
    pairs: int  # The guests' choices that fall here.


class _Route:
    """Who goes where. It is known on the device at once, and on the host once it has settled."""

    def __init__(self, hop: Hop, choices: Choices) -> None:
        self.group, peers = hop.group, hop.group.size()
        parcels, self._tickets, tallies = kernels.address(
            choices.experts, choices.weights, choices.first, hop.experts, peers, hop.group.rank(), hop.waves
        )
        self._counts = tallies.new_empty(2, peers, hop.waves, 2)
        leaving, coming = self._counts.view(2, -1)
        work = dist.all_to_all_single(
            coming, torch.sum(tallies, 0, out=leaving), group=hop.group, async_op=True
        )
        self._on_host = torch.empty(self._counts.shape, device="cpu", pin_memory=tallies.is_cuda)
        with torch.cuda.stream(hop.stream) if hop.stream else nullcontext():
            work.wait()
            self._on_host.copy_(self._counts, non_blocking=True)
        self._counted = hop.stream and hop.stream.record_event()
        _, self.slot_of_visit, self._visit_of_slot, self.token_of_slot, _ = kernels.dispatch(
            parcels, 0, hop.waves * peers
        )
        self.waves: list[_Wave] = []

    def settle(self) -> Tensor:
        """Returns each leaving row's weights and experts."""
        if self._counted:
            self._counted.synchronize()
        end = 0
        for leaving, coming in self._on_host.permute(2, 0, 1, 3).int().tolist():
            sent, received = ([n + -n % GROUP_ALIGNMENT for n, _ in side] for side in (leaving, coming))
            self.waves.append(_Wave(slice(end, end + sum(sent)), sent, received, sum(n for _, n in coming)))
            end += sum(sent)
        self.token_of_slot = self.token_of_slot[:end]
        tickets = _picked(self._tickets, self._visit_of_slot[:end])
        del self._tickets, self._visit_of_slot
        return tickets

    def send(self, *packed: Tensor) -> list["_Message"]:
        return [
            _Message(
                self.group,
                [rows[wave.slots] for rows in packed],
                wave.sent,
                [rows.new_empty(sum(wave.received), rows.shape[1]) for rows in packed],
                wave.received,
            )
            for wave in self.waves
        ]

    def send_back(self, wave: _Wave, results: Sequence[Tensor], homes: list[Tensor]) -> "_Message":
        """The first wave makes the `homes`, which all fill."""
        homes[:] = homes or [rows.new_empty(len(self.token_of_slot), rows.shape[1]) for rows in results]
        return _Message(self.group, results, wave.received, [home[wave.slots] for home in homes], wave.sent)


class _Message:
    def __init__(
        self,
        group: ProcessGroup,
        parts: Sequence[Tensor],
        sent: list[int],
        places: list[Tensor],
        received: list[int],
    ) -> None:
        self._places = places
        self._works = [
            dist.all_to_all_single(place, part, received, sent, group, async_op=True)
            for place, part in zip(places, parts, strict=True)
        ]

    def receive(self) -> list[Tensor]:
        while self._works:
            self._works.pop(0).wait()
        places, self._places = self._places, []
        return places


@dataclass(frozen=True)
class _Exchange:
    """Unless the guests' rows are kept, the backward pass sends them again."""

    hop: Hop
    inner: Server

    def forward(
        self, x: Tensor, choices: Choices, residual: Tensor | None, kept: list[Tensor] | None
    ) -> tuple[Tensor, Any]:
        hop, route = self.hop, _Route(self.hop, choices)
        own = Choices(choices.experts, choices.weights, choices.first + hop.group.rank() * hop.experts)
        # With no count yet, the pre-activation of its own tokens would be kept at the size of the worst case.
        result, own_memo = self.inner.forward(x, own, residual, kept if hop.next else None)
        tickets = route.settle()
        memos, returning = [], []
        homes: list[Tensor] = []
        for wave, message in zip(
            route.waves, route.send(_picked(x, route.token_of_slot), tickets), strict=True
        ):
            rows, tickets = message.receive()
            if kept is not None:
                kept.append(rows)
            weights, chosen = tickets.chunk(2, 1)
            guests = Choices(chosen.int(), weights.contiguous(), _FIRST_ON_TICKET, wave.pairs)
            y, memo = self.inner.forward(rows, guests, None, kept)
            memos.append(memo)
            returning.append(route.send_back(wave, [y], homes))
        for message in returning:
            message.receive()
        return _picked(homes[0], route.slot_of_visit, result), (route, own_memo, memos)

    def backward(
        self, memo: Any, x: Tensor, grad_y: Tensor, kept: Iterator[Tensor] | None
    ) -> Sequence[Tensor]:
        route, own_memo, memos = memo
        leaving = (grad_y, x) if kept is None else (grad_y,)
        messages = route.send(*(_picked(rows, route.token_of_slot) for rows in leaving))
        own = self.inner.backward(own_memo, x, grad_y, kept if self.hop.next else None)
        returning = []
        homes: list[Tensor] = []
        for wave, message, wave_memo in zip(route.waves, messages, memos, strict=True):
            grad_rows, *sent_again = message.receive()
            rows = sent_again[0] if kept is None else next(kept)
            returning.append(
                route.send_back(wave, self.inner.backward(wave_memo, rows, grad_rows, kept), homes)
            )
        for message in returning:
            message.receive()
        return [_picked(home, route.slot_of_visit, base) for home, base in zip(homes, own, strict=True)]


def _picked(source: Tensor, index: Tensor, base: Tensor | None = None) -> Tensor:
    picked: Tensor = kernels.gather_rows(source, index, None, base, source.dtype)
    return picked
