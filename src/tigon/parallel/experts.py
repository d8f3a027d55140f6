"""Expert parallelism: tokens visit the ranks that hold their experts, and the results come back.

A token crosses to each other node once, and within a node to each rank once. Messages have their true sizes,
which the host waits for while the GPU serves the rank's own tokens. Guests then come in waves, so that one
travels while another is computed. Autograd runs the same steps backwards, and so overlaps them too.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from tigon.models.peers import Bank, Choices
from tigon.ops import Keep
from tigon.ops.experts import GROUP_ALIGNMENT
from tigon.ops.function import Function, Gradients
from tigon.ops.library import kernels

_WAVES = 2
_FIRST_ON_TICKET = 1  # csrc/kernels/address/address.h


class Hop:
    """One leg of the way, over a group whose ranks each lead to `experts` of them, through the `next` leg."""

    def __init__(self, group: ProcessGroup, experts: int, next: "Hop | None", device: torch.device) -> None:
        self.group, self.experts, self._next = group, experts, next
        # Between nodes, the work on this node's own tokens is long enough to hide the journey.
        self.waves = 1 if next else _WAVES
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def __call__(
        self,
        bank: Bank,
        x: Tensor,
        choices: Choices,
        residual: Tensor | None,
        keep: Keep,
        memo: list[Any] | None,
    ) -> Tensor:
        def serve(x: Tensor, choices: Choices, residual: Tensor | None, keep: Keep) -> Tensor:
            if self._next:
                return self._next(bank, x, choices, residual, keep, memo)
            return bank(x, choices, residual, keep)

        repeats = keep is Keep.INPUT_ALONE
        route = memo.pop(0) if memo and repeats else _Route(self, choices)
        if memo is not None and not repeats:
            memo.append(route)
        own = choices._replace(first=choices.first + self.group.rank() * self.experts, pairs=None)
        # With no count yet, its pre-activation would be kept at the size of the worst case.
        result = serve(x, own, residual, keep if repeats or self._next else Keep.INPUT)

        route.settle()
        journey = _Journey(route)
        parcels = _Send.call(journey, x, choices.weights)
        served = []
        for wave, plan in enumerate(route.waves):
            rows, weights, chosen = _Arrive.call(journey, wave, *parcels[2 * wave : 2 * wave + 2])
            y = serve(rows, Choices(chosen, weights, _FIRST_ON_TICKET, plan.choices), None, keep)
            served.append(y if repeats else _Return.call(journey, wave, y))
        return result if repeats else _Collect.call(journey, result, *served)


@dataclass(frozen=True)
class _Wave:
    slots: slice  # of the rows that leave
    sent: list[int]
    received: list[int]
    choices: int  # that the guests have here


class _Route:
    """Who goes where. It is known on the device at once, and on the host once it has settled."""

    def __init__(self, hop: Hop, choices: Choices) -> None:
        self.group, peers = hop.group, hop.group.size()
        parcels, self.tickets, tallies = kernels.address(
            choices.experts,
            choices.weights.detach(),
            choices.first,
            hop.experts,
            peers,
            hop.group.rank(),
            hop.waves,
        )
        counts = tallies.new_empty(2, peers, hop.waves, 2)
        torch.sum(tallies, 0, out=counts[0].view(-1))
        work = dist.all_to_all_single(counts[1], counts[0], group=hop.group, async_op=True)
        self._on_device = counts
        self._counts = torch.empty(counts.shape, device="cpu", pin_memory=counts.is_cuda)
        with torch.cuda.stream(hop.stream) if hop.stream else nullcontext():
            work.wait()
            self._counts.copy_(counts, non_blocking=True)
        self._counted = hop.stream and hop.stream.record_event()
        _, self.slot_of_visit, self._visit_of_slot, self.token_of_slot, _ = kernels.dispatch(
            parcels, 0, hop.waves * peers
        )
        self.waves: list[_Wave] = []

    def settle(self) -> None:
        if self.waves:
            return
        if self._counted:
            self._counted.synchronize()
        end = 0
        for leaving, coming in self._counts.permute(2, 0, 1, 3).int().tolist():
            sent, received = ([n + -n % GROUP_ALIGNMENT for n, _ in side] for side in (leaving, coming))
            self.waves.append(_Wave(slice(end, end + sum(sent)), sent, received, sum(n for _, n in coming)))
            end += sum(sent)
        self.token_of_slot = self.token_of_slot[:end]
        self.tickets = _picked(self.tickets, self._visit_of_slot[:end])


class _Journey:
    """The messages under way in one pass, out to the experts and home again."""

    def __init__(self, route: _Route) -> None:
        self.route = route
        self._guests: dict[int, list[Tensor]] = {}
        self._home: list[Tensor] = []
        self._works: dict[int, list[Any]] = {}

    def set_out(self, *packed: Tensor) -> list[Tensor]:
        """Returns each wave's buffers in turn, which are filled once it has arrived."""
        for index, wave in enumerate(self.route.waves):
            guests = self._guests[index] = [t.new_empty(sum(wave.received), t.shape[1]) for t in packed]
            self._start(index, guests, [t[wave.slots] for t in packed], wave.received, wave.sent)
        return [tensor for guests in self._guests.values() for tensor in guests]

    def arrive(self, index: int) -> list[Tensor]:
        for work in self._works.pop(index):
            work.wait()
        return self._guests.pop(index)

    def turn_back(self, index: int, *results: Tensor) -> None:
        wave, slots = self.route.waves[index], len(self.route.token_of_slot)
        self._home = self._home or [t.new_empty(slots, t.shape[1]) for t in results]
        self._start(index, [t[wave.slots] for t in self._home], results, wave.sent, wave.received)

    def come_home(self) -> list[Tensor]:
        while self._works:
            for work in self._works.popitem()[1]:
                work.wait()
        home, self._home = self._home, []
        return home

    def _start(
        self, index: int, into: Sequence[Tensor], rows: Sequence[Tensor], received: list[int], sent: list[int]
    ) -> None:
        # Autograd must not see a buffer change after it has been handed on.
        self._works[index] = [
            dist.all_to_all_single(
                place.data, part.detach().contiguous(), received, sent, self.route.group, async_op=True
            )
            for place, part in zip(into, rows, strict=True)
        ]


def _picked(source: Tensor, index: Tensor, base: Tensor | None = None) -> Tensor:
    picked: Tensor = kernels.gather_rows(source, index, None, base, source.dtype)
    return picked


class _Send(Function):
    @staticmethod
    def forward(ctx: Any, journey: _Journey, x: Tensor, weights: Tensor) -> Any:
        ctx.journey = journey
        ctx.set_materialize_grads(False)
        return tuple(journey.set_out(_picked(x, journey.route.token_of_slot), journey.route.tickets))

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Gradients:
        return None, *(_picked(grad, ctx.journey.route.slot_of_visit) for grad in ctx.journey.come_home())


class _Arrive(Function):
    @staticmethod
    def forward(ctx: Any, journey: _Journey, wave: int, rows: Tensor, tickets: Tensor) -> Any:
        ctx.journey, ctx.wave = journey, wave
        journey.arrive(wave)
        weights, chosen = tickets.chunk(2, 1)
        return rows.detach(), weights.contiguous(), chosen.int()

    @staticmethod
    def backward(ctx: Any, grad_rows: Tensor, grad_weights: Tensor, _: Tensor) -> Gradients:
        ctx.journey.turn_back(ctx.wave, grad_rows, grad_weights)
        return None, None, None, None


class _Return(Function):
    """Its result is empty, and only ties `_Collect` to it."""

    @staticmethod
    def forward(ctx: Any, journey: _Journey, wave: int, y: Tensor) -> Any:
        ctx.journey, ctx.wave = journey, wave
        ctx.set_materialize_grads(False)
        journey.turn_back(wave, y)
        return y.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Gradients:
        return None, None, *ctx.journey.arrive(ctx.wave)


class _Collect(Function):
    @staticmethod
    def forward(ctx: Any, journey: _Journey, base: Tensor, *_: Tensor) -> Any:
        ctx.journey = journey
        return _picked(journey.come_home()[0], journey.route.slot_of_visit, base)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        route = ctx.journey.route
        ctx.journey.set_out(_picked(grad, route.token_of_slot))
        return None, grad, *(None for _ in route.waves)
