"""Expert parallelism by all-to-all, where gathering all tokens as token_gather.py does would cost too much.

Each rank holds some of a layer's experts. It *dispatches* a token to every other rank that holds one of the
token's top-k experts, once however many of them are there. That rank returns the weighted sum of its experts'
outputs, and the token's own rank *combines* these sums with that of its own experts.

An all-to-all needs its sizes on the host, but the routing is known only on the GPU. So that the GPU has work
while the host waits for the sizes, the dispatch is split into two *chunks*:

- The fixed chunk has the same number of *send slots* for every rank, half of what even routing would fill.
  All ranks know that size beforehand, so it leaves at once. Slots that no token fills are padding.
- The remainder chunk takes all other tokens, at its true size. No token is ever dropped.

The forward pass then overlaps communication with compute like this:

    compute         own tokens           | fixed chunk        | remainder          |                   | sum
    communication   counts, fixed chunk  | remainder          | fixed chunk back   | remainder back    |

The backward pass takes the same route with the sizes known, so its host never waits.

All ranks learn all the counts. If one rank's experts are popular, its remainder is not saved for the backward
pass. If they are very popular, the remainder goes in several rounds, which bounds what arrives at once.

Experts that span nodes are reached in two `AllToAllStage`s. A token first crosses to each other node once,
and is then dispatched within that node, so the slow links carry it as seldom as possible.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from tigon.ops.experts import Choices, ExpertExecutor, TokenDispatcher
from tigon.ops.library import kernels
from tigon.parallel import transfers
from tigon.parallel.transfers import Transfer
from tigon.runtime import heartbeat
from tigon.runtime.streams import SideStream

_FIXED_CHUNK_SHARE = 0.5  # The share of the expected tokens that the fixed chunk has slots for.
# A received token numbers the receiver's experts from 1, and has 0 for a choice that lies elsewhere.
_FIRST_RECEIVED_EXPERT = 1
# These are multiples of a rank's mean load. Even routing puts about half of that in the remainder.
_MAX_SAVED_LOAD = 0.8
_MAX_ROUND_LOAD = 2


class DispatchStage(Protocol):
    """One level of the dispatch, over `group`. Through each rank a token reaches so many `experts`."""

    @property
    def group(self) -> ProcessGroup: ...

    @property
    def experts(self) -> int: ...

    @property
    def next(self) -> "DispatchStage | None": ...

    def dispatcher(self, tokens: int) -> TokenDispatcher: ...


class AllToAllStage:
    """One level of the dispatch: an all-to-all over `group`, across nodes or within one.

    Through each rank of the group a token reaches `experts` of the model's `total_experts`. They are that
    rank's own, or those that the `next` stage reaches from there.
    """

    def __init__(
        self,
        group: ProcessGroup,
        experts: int,
        total_experts: int,
        next: DispatchStage | None,
        device: torch.device,
    ) -> None:
        self.group, self.experts, self.next = group, experts, next
        self._expert_share = experts / total_experts
        self.side_stream = SideStream(device, priority=-1)

    def dispatcher(self, tokens: int) -> TokenDispatcher:
        """Returns a function that extends a rank's own experts to those of all ranks.

        `tokens` sizes the fixed chunk, so all ranks must give the same number. Any number gives the right
        result, and the most tokens that a rank has gives the best speed.
        """
        return partial(self._wrap, tokens)

    def fixed_chunk_limits(self, tokens: int, top_k: int) -> tuple[int, int]:
        """The fixed chunk's send slots for each rank, and the most experts that a token in it may use there.

        The second limit bounds the work that the chunk brings, so the receiver can allocate without a count.
        """
        if self.next:  # Across nodes, the work on this node's own tokens is long enough to hide the counts.
            return 0, top_k
        chance_of_visit = 1 - (1 - self._expert_share) ** top_k
        mean_choices = top_k * self._expert_share / chance_of_visit
        return int(_FIXED_CHUNK_SHARE * tokens * chance_of_visit), min(top_k, math.ceil(mean_choices))

    def _wrap(self, tokens: int, local: ExpertExecutor) -> ExpertExecutor:
        return _DistributedExperts(self, tokens, self.next.dispatcher(tokens)(local) if self.next else local)


class _Chunk(NamedTuple):
    """One all-to-all's part of a dispatch."""

    slots: slice  # Its send slots, which are ordered by destination.
    send_counts: list[int]  # The rows that go to each rank.
    receive_counts: list[int]  # The rows that come from each rank.
    max_choices: int  # The received tokens choose this rank's experts at most this many times in all.
    may_be_saved: bool = True


class _DispatchPlan:
    """Which token goes in which send slot, for one layer and micro-batch.

    The slots are assigned on the GPU. `chunks` starts with the fixed chunk, if the stage has one, and gains
    the remainder in `wait_for_counts`.
    """

    def __init__(self, stage: AllToAllStage, tokens: int, choices: Choices) -> None:
        self._group, ranks, own = stage.group, stage.group.size(), stage.group.rank()
        self._tokens, self._top_k = max(1, tokens), choices.experts.shape[1]
        # The ranks of the next stage must all run it equally often, so only the last stage has rounds.
        self._is_last_stage = stage.next is None
        slots, max_choices = stage.fixed_chunk_limits(tokens, self._top_k)
        # `_slots_of_token` is [tokens, ranks], with -1 where a token does not go. For each slot,
        # `_token_of_slot` has its token, and `_routing` that token's top-k weights and experts.
        self._slots_of_token, self._token_of_slot, self._routing, counts = kernels.dispatch_layout(
            choices.experts, choices.weights, choices.first, stage.experts, ranks, own, slots, max_choices
        )

        # The remainder's counts of tokens and of choices, for each sender and each receiver.
        transfer = transfers.all_gather(stage.group, counts[None])
        self._host_counts = torch.empty(ranks, ranks, 2, device="cpu", pin_memory=counts.is_cuda)
        with stage.side_stream:
            # The main stream has not waited, so it must not get these tensors' memory back yet.
            self._counts = counts, transfer.wait()
            self._host_counts.copy_(self._counts[1], non_blocking=True)
        self._counts_copied = stage.side_stream.record_event()

        sizes = [slots * (rank != own) for rank in range(ranks)]
        self.chunks = [_Chunk(slice(0, sum(sizes)), sizes, sizes, max_choices * sum(sizes))] if slots else []

    @heartbeat.may_block
    def wait_for_counts(self) -> list[_Chunk]:
        """Blocks the host until it knows the size of the remainder, and appends and returns its rounds."""
        if self._counts_copied:
            self._counts_copied.synchronize()
        own, start = self._group.rank(), self.chunks[0].slots.stop if self.chunks else 0
        counts = self._host_counts.long()
        sent, received = counts[own, :, 0].tolist(), counts[:, own, 0].tolist()
        rows, choices = counts.sum(0).T.tolist()
        load = max(choices) / (self._tokens * self._top_k) if self._is_last_stage else 0
        # A round has so few rows that it stays within the limit even if all their choices are on one rank.
        rounds = 1 if load <= _MAX_ROUND_LOAD else -(-max(rows) // (_MAX_ROUND_LOAD * self._tokens))

        remainder = []
        for index in range(rounds):
            sends, receives = (
                [len(_part_of(count, index, rounds)) for count in each] for each in (sent, received)
            )
            limit = min(choices[own], sum(receives) * self._top_k)
            slots, start = slice(start, start + sum(sends)), start + sum(sends)
            remainder.append(_Chunk(slots, sends, receives, limit, load <= _MAX_SAVED_LOAD))
        if rounds > 1:
            self._order_by_round(remainder[0].slots.start, sent, rounds)
        self.chunks += remainder
        return remainder

    def _order_by_round(self, start: int, sent: Sequence[int], rounds: int) -> None:
        """Renumbers the remainder's slots, so that each round's are adjacent and ordered by destination."""
        firsts = list(accumulate(sent, initial=start))
        parts = [
            (first, _part_of(count, index, rounds))
            for index in range(rounds)
            for first, count in zip(firsts, sent, strict=False)
        ]
        pieces = [first + torch.arange(part.start, part.stop) for first, part in [(0, range(start)), *parts]]
        old_slots = torch.cat(pieces).to(self._routing.device)
        # The last entry is for the index -1, which stands for no slot.
        new_slots = torch.cat([old_slots.argsort(), old_slots.new_full((1,), -1)]).int()
        self._slots_of_token = new_slots[self._slots_of_token]
        self._token_of_slot, self._routing = self._token_of_slot[old_slots], self._routing[old_slots]

    def dispatch_tokens(self, chunk: _Chunk, x: Tensor) -> list[Transfer]:
        """Sends a chunk's tokens, and their routing."""
        return [*self.dispatch_rows(chunk, [x]), self._dispatch(chunk, self._routing[chunk.slots])]

    def dispatch_rows(self, chunk: _Chunk, sources: Sequence[Tensor]) -> list[Transfer]:
        """Sends a chunk's rows of these tensors."""
        tokens = self._token_of_slot[chunk.slots]
        return [self._dispatch(chunk, _gather_rows(source, tokens)) for source in sources]

    def send_back(self, chunk: _Chunk, results: Sequence[Tensor], buffers: list[Tensor]) -> list[Transfer]:
        """Returns each received row's results to the slot that it came from.

        `buffers` has a tensor for each result, with a row for each slot. The first chunk allocates them.
        """
        slots, counts = self.chunks[-1].slots.stop, (chunk.receive_counts, chunk.send_counts)
        buffers[:] = buffers or [rows.new_empty(slots, rows.shape[1]) for rows in results]
        return [
            transfers.all_to_all(self._group, *counts, rows, buffer[chunk.slots])
            for rows, buffer in zip(results, buffers, strict=True)
        ]

    def combine(self, returned: Tensor, own: Tensor) -> Tensor:
        """Adds to each token's `own` result the rows that were `returned` to its slots."""
        return _gather_rows(returned, self._slots_of_token, own)

    def free_routing(self) -> None:
        """The plan lives until the backward pass, which does not send the routing again."""
        del self._routing

    def _dispatch(self, chunk: _Chunk, rows: Tensor) -> Transfer:
        return transfers.all_to_all(self._group, chunk.send_counts, chunk.receive_counts, rows)


@dataclass(frozen=True)
class _DistributedExperts:
    """An `ExpertExecutor` for all experts that a stage reaches. `local` runs this rank's part of them.

    If `saved` is given, the received tokens are saved in it. Otherwise the backward pass sends them again.
    """

    stage: AllToAllStage
    tokens: int
    local: ExpertExecutor

    def forward(
        self, x: Tensor, choices: Choices, residual: Tensor | None, saved: list[Tensor] | None
    ) -> tuple[Tensor, Any]:
        stage, plan = self.stage, _DispatchPlan(self.stage, self.tokens, choices)
        fixed = [(chunk, plan.dispatch_tokens(chunk, x)) for chunk in plan.chunks]

        # While the fixed chunk travels, this rank's own tokens go through its experts. How many choose them
        # is not known, so their pre-activation is not saved, which would take the worst case's memory.
        own = Choices(choices.experts, choices.weights, choices.first + stage.group.rank() * stage.experts)
        own_result, own_memo = self.local.forward(x, own, residual, saved if stage.next else None)
        computed = [self._compute_received(chunk, arriving, saved) for chunk, arriving in fixed]

        # The remainder leaves from the side stream, or it would queue behind all that compute. Memory that
        # this stream allocates is safe to reuse there, since each dispatch first makes it wait for the main.
        remainder = plan.wait_for_counts()
        with stage.side_stream if len(remainder) == 1 else nullcontext():
            arriving = plan.dispatch_tokens(remainder[0], x)

        # Each chunk's results travel back while the next chunk is computed.
        returned: list[Tensor] = []
        memos = [memo for _, memo in computed]
        leaving = plan.send_back(plan.chunks[0], [computed.pop()[0]], returned) if fixed else []
        for chunk in remainder:
            y, memo = self._compute_received(chunk, arriving or plan.dispatch_tokens(chunk, x), saved)
            memos.append(memo)
            earlier, leaving = leaving, plan.send_back(chunk, [y], returned)
            _wait_for(earlier)
        plan.free_routing()
        _wait_for(leaving)
        return plan.combine(returned[0], own_result), (plan, own_memo, memos)

    def backward(
        self, memo: Any, x: Tensor, grad_y: Tensor, saved: Iterator[Tensor] | None
    ) -> Sequence[Tensor]:
        plan, own_memo, chunk_memos = cast(tuple[_DispatchPlan, Any, list[Any]], memo)

        def dispatch(chunk: _Chunk) -> list[Transfer]:
            return plan.dispatch_rows(chunk, [grad_y] if saved and chunk.may_be_saved else [grad_y, x])

        # Rounds are there to save memory, so they neither leave early nor hold their wgrad GEMMs' operands.
        has_rounds = sum(not chunk.may_be_saved for chunk in plan.chunks) > 1
        dispatched = [[] if has_rounds else dispatch(chunk) for chunk in plan.chunks]
        leaving: list[Transfer] = []
        returned: list[Tensor] = []
        # The wgrad GEMMs run at the end of this block, and so hide the last chunk's way back.
        with nullcontext() if has_rounds else self.local.deferred_wgrad():
            own_grads = self.local.backward(own_memo, x, grad_y, saved if self.stage.next else None)
            for chunk, arriving, chunk_memo in zip(plan.chunks, dispatched, chunk_memos, strict=True):
                grad_rows, *sent_again = _wait_for(arriving or dispatch(chunk))
                own_saved = saved if chunk.may_be_saved else None
                rows = sent_again[0] if own_saved is None else next(own_saved)
                grads = self.local.backward(chunk_memo, rows, grad_rows, own_saved)
                earlier, leaving = leaving, plan.send_back(chunk, grads, returned)
                _wait_for(earlier)
        _wait_for(leaving)
        return [plan.combine(others, own) for others, own in zip(returned, own_grads, strict=True)]

    def deferred_wgrad(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _compute_received(
        self, chunk: _Chunk, arriving: list[Transfer], saved: list[Tensor] | None
    ) -> tuple[Tensor, Any]:
        rows, routing = _wait_for(arriving)
        saved = saved if chunk.may_be_saved else None
        if saved is not None:
            saved.append(rows)
        weights, experts = routing.chunk(2, 1)
        choices = Choices(experts.int(), weights.contiguous(), _FIRST_RECEIVED_EXPERT, chunk.max_choices)
        return self.local.forward(rows, choices, None, saved)


def _wait_for(started: list[Transfer]) -> list[Tensor]:
    """Returns the transfers' results, and empties the list."""
    results = [transfer.wait() for transfer in started]
    started.clear()
    return results


def _part_of(count: int, index: int, parts: int) -> range:
    return range(count * index // parts, count * (index + 1) // parts)


def _gather_rows(source: Tensor, index: Tensor, base: Tensor | None = None) -> Tensor:
    """For each row of `index`, the sum of the rows of `source` that it names, plus that row of `base`."""
    gathered: Tensor = kernels.gather_rows(source, index, None, base, source.dtype)
    return gathered
