"""Expert parallelism: tokens visit the ranks that hold their experts, and the results come back.

A token crosses to each other node once, and within a node to each rank once. Between ranks they go in two
waves, so that one travels while the other is computed. The first has a size that all know beforehand, half of
what is expected. The second takes the rest at its true size, which the host waits for while the GPU serves
its own tokens and the first wave. The backward pass knows the sizes, and waits for nothing on the host.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from tigon.ops.experts import Choices, ExpertExecutor, TokenDispatcher
from tigon.ops.library import kernels
from tigon.runtime.streams import SideStream

_LEAD_SHARE = 0.5
_FIRST_ON_TICKET = 1  # csrc/kernels/address/address.h


class AllToAllStage:
    """One leg of the way. Each rank of the group leads to `experts` of `total`, through the `next` leg."""

    def __init__(
        self,
        group: ProcessGroup,
        experts: int,
        total: int,
        next: "AllToAllStage | None",
        device: torch.device,
    ) -> None:
        self.group, self.experts, self.next = group, experts, next
        self._share = experts / total
        self.aside = SideStream(device, priority=-1)

    def mixing(self, rows: int) -> TokenDispatcher:
        """All ranks must give the same `rows`. Any number is correct; the most that one has is best."""
        return partial(self._around, rows)

    def _around(self, rows: int, own: ExpertExecutor) -> ExpertExecutor:
        return _Exchange(self, rows, self.next.mixing(rows)(own) if self.next else own)

    def first_wave(self, rows: int, top_k: int) -> tuple[int, int]:
        """Its seats for each peer, and the most choices that one of them serves."""
        if self.next:  # Between nodes, the work on this node's own tokens is long enough.
            return 0, top_k
        visiting = 1 - (1 - self._share) ** top_k
        return int(_LEAD_SHARE * rows * visiting), min(top_k, math.ceil(top_k * self._share / visiting))


class _Wave(NamedTuple):
    seats: slice  # of the rows that leave
    sent: list[int]
    received: list[int]
    pairs: int  # At most this many of the guests' choices fall here.


class _Route:
    """Who goes where. It is known on the device at once, and on the host once it has settled."""

    def __init__(self, hop: AllToAllStage, rows: int, choices: Choices) -> None:
        self._group, peers, own = hop.group, hop.group.size(), hop.group.rank()
        lead, light = hop.first_wave(rows, choices.experts.shape[1])
        self.seat_of_visit, self._token_of_seat, self._tickets, leaving = kernels.address(
            choices.experts, choices.weights, choices.first, hop.experts, peers, own, lead, light
        )
        self._counts = leaving.repeat(2, 1, 1)
        work = dist.all_to_all_single(self._counts[1], self._counts[0], group=hop.group, async_op=True)
        self._on_host = torch.empty(self._counts.shape, device="cpu", pin_memory=leaving.is_cuda)
        with hop.aside:
            work.wait()
            self._on_host.copy_(self._counts, non_blocking=True)
        self._counted = hop.aside.mark()
        sizes = [lead * (peer != own) for peer in range(peers)]
        self.waves = [_Wave(slice(0, sum(sizes)), sizes, sizes, light * sum(sizes))] if lead else []

    def wait_for_update(self) -> None:
        if self._counted:
            self._counted.synchronize()
        (sent, _), (received, pairs) = self._on_host.mT.int().tolist()
        start = self.waves[0].seats.stop if self.waves else 0
        self.waves.append(_Wave(slice(start, start + sum(sent)), sent, received, sum(pairs)))

    def send_tokens(self, x: Tensor) -> "_Message":
        """Those of the latest wave, with their weights and experts."""
        wave = self.waves[-1]
        return self._send(wave, [*self._packed(wave, [x]), self._tickets[wave.seats]])

    def send_again(self, sources: Sequence[Tensor]) -> list["_Message"]:
        return [self._send(wave, self._packed(wave, sources)) for wave in self.waves]

    def send_back(self, wave: _Wave, results: Sequence[Tensor], homes: list[Tensor]) -> "_Message":
        """The first wave makes the `homes`, which all fill."""
        homes[:] = homes or [rows.new_empty(self.waves[-1].seats.stop, rows.shape[1]) for rows in results]
        return _Message(self._group, results, wave.received, [home[wave.seats] for home in homes], wave.sent)

    def forget_tickets(self) -> None:
        del self._tickets

    def _packed(self, wave: _Wave, sources: Sequence[Tensor]) -> list[Tensor]:
        return [_picked(source, self._token_of_seat[wave.seats]) for source in sources]

    def _send(self, wave: _Wave, parts: Sequence[Tensor]) -> "_Message":
        places = [rows.new_empty(sum(wave.received), rows.shape[1]) for rows in parts]
        return _Message(self._group, parts, wave.sent, places, wave.received)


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

    hop: AllToAllStage
    rows: int
    inner: ExpertExecutor

    def forward(
        self, x: Tensor, choices: Choices, residual: Tensor | None, kept: list[Tensor] | None
    ) -> tuple[Tensor, Any]:
        hop, route = self.hop, _Route(self.hop, self.rows, choices)
        enter_on_rank0 = route.send_tokens(x) if route.waves else None
        own = Choices(choices.experts, choices.weights, choices.first + hop.group.rank() * hop.experts)
        # With no count, the pre-activation of its own tokens would be kept at the size of the worst case.
        result, own_memo = self.inner.forward(x, own, residual, kept if hop.next else None)
        served = [self._serve(route.waves[0], enter_on_rank0, kept)] if enter_on_rank0 else []
        route.wait_for_update()
        # On the main stream it would queue behind all that work. What the side stream allocates is safe to
        # use again there, since each exchange begins by making it wait for the main one.
        with hop.aside:
            following = route.send_tokens(x)
        route.forget_tickets()
        homes: list[Tensor] = []
        returning = [route.send_back(route.waves[0], [y], homes) for y, _ in served]
        served.append(self._serve(route.waves[-1], following, kept))
        returning.append(route.send_back(route.waves[-1], [served[-1][0]], homes))
        for message in returning:
            message.receive()
        return _picked(homes[0], route.seat_of_visit, result), (route, own_memo, [memo for _, memo in served])

    def backward(
        self, memo: Any, x: Tensor, grad_y: Tensor, kept: Iterator[Tensor] | None
    ) -> Sequence[Tensor]:
        route, own_memo, memos = memo
        messages = route.send_again((grad_y, x) if kept is None else (grad_y,))
        returning = []
        homes: list[Tensor] = []
        # The experts' own gradients come last, and so hide the last wave's way back.
        with self.inner.together():
            own = self.inner.backward(own_memo, x, grad_y, kept if self.hop.next else None)
            for wave, message, wave_memo in zip(route.waves, messages, memos, strict=True):
                grad_rows, *sent_again = message.receive()
                rows = sent_again[0] if kept is None else next(kept)
                grads = self.inner.backward(wave_memo, rows, grad_rows, kept)
                returning.append(route.send_back(wave, grads, homes))
        for message in returning:
            message.receive()
        return [_picked(home, route.seat_of_visit, base) for home, base in zip(homes, own, strict=True)]

    def together(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _serve(self, wave: _Wave, message: _Message, kept: list[Tensor] | None) -> tuple[Tensor, Any]:
        rows, tickets = message.receive()
        if kept is not None:
            kept.append(rows)
        weights, chosen = tickets.chunk(2, 1)
        guests = Choices(chosen.int(), weights.contiguous(), _FIRST_ON_TICKET, wave.pairs)
        return self.inner.forward(rows, guests, None, kept)


def _picked(source: Tensor, index: Tensor, base: Tensor | None = None) -> Tensor:
    picked: Tensor = kernels.gather_rows(source, index, None, base, source.dtype)
    return picked
