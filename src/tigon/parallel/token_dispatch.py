"""Expert parallelism: the all-to-all dispatch of tokens to their experts' ranks, and the combine of results.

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

Experts that span nodes are reached in two `AllToAllStage`s. A token first crosses to each other node once,
and is then dispatched within that node, so the slow links carry it as seldom as possible.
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
from tigon.runtime import heartbeat
from tigon.runtime.streams import SideStream

_FIXED_CHUNK_SHARE = 0.5  # The share of the expected tokens that the fixed chunk has slots for.
# A received token numbers the receiver's experts from 1, and has 0 for a choice that lies elsewhere.
_FIRST_RECEIVED_EXPERT = 1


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
        next: "AllToAllStage | None",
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


class _AllToAll:
    """Asynchronous all-to-alls of several tensors with the same row counts. They start at construction."""

    def __init__(
        self,
        group: ProcessGroup,
        inputs: Sequence[Tensor],
        send_counts: list[int],
        outputs: list[Tensor],
        receive_counts: list[int],
    ) -> None:
        self._outputs = outputs
        self._works = [
            dist.all_to_all_single(output, rows, receive_counts, send_counts, group, async_op=True)
            for output, rows in zip(outputs, inputs, strict=True)
        ]

    @heartbeat.may_block
    def wait(self) -> list[Tensor]:
        """Returns the received tensors, and lets go of them so that they are freed after their last use."""
        while self._works:
            self._works.pop(0).wait()
        outputs, self._outputs = self._outputs, []
        return outputs


class _DispatchPlan:
    """Which token goes in which send slot, for one layer and micro-batch.

    The slots are assigned on the GPU. `chunks` starts with the fixed chunk, if the stage has one, and gains
    the remainder in `wait_for_counts`.
    """

    @heartbeat.may_block
    def __init__(self, stage: AllToAllStage, tokens: int, choices: Choices) -> None:
        self._group, ranks, own = stage.group, stage.group.size(), stage.group.rank()
        slots, max_choices = stage.fixed_chunk_limits(tokens, choices.experts.shape[1])
        # `_slots_of_token` is [tokens, ranks], with -1 where a token does not go. For each slot,
        # `_token_of_slot` has its token, and `_routing` that token's top-k weights and experts.
        self._slots_of_token, self._token_of_slot, self._routing, counts = kernels.dispatch_layout(
            choices.experts, choices.weights, choices.first, stage.experts, ranks, own, slots, max_choices
        )

        # The ranks exchange the remainder's counts of tokens and choices: row 0 is sent, and row 1 received.
        self._counts = counts.repeat(2, 1, 1)
        work = dist.all_to_all_single(self._counts[1], self._counts[0], group=stage.group, async_op=True)
        self._host_counts = torch.empty(self._counts.shape, device="cpu", pin_memory=counts.is_cuda)
        with stage.side_stream:
            work.wait()
            self._host_counts.copy_(self._counts, non_blocking=True)
        self._counts_copied = stage.side_stream.record_event()

        sizes = [slots * (rank != own) for rank in range(ranks)]
        self.chunks = [_Chunk(slice(0, sum(sizes)), sizes, sizes, max_choices * sum(sizes))] if slots else []

    def wait_for_counts(self) -> None:
        """Blocks the host until it knows the size of the remainder chunk, and appends that chunk."""
        if self._counts_copied:
            self._counts_copied.synchronize()
        (sent, _), (received, choices) = self._host_counts.mT.int().tolist()
        start = self.chunks[0].slots.stop if self.chunks else 0
        self.chunks.append(_Chunk(slice(start, start + sum(sent)), sent, received, sum(choices)))

    def dispatch_tokens(self, x: Tensor) -> _AllToAll:
        """Sends the tokens of the latest chunk, with their routing."""
        chunk = self.chunks[-1]
        return self._dispatch(chunk, [*self._fill_slots(chunk, [x]), self._routing[chunk.slots]])

    def dispatch_again(self, sources: Sequence[Tensor]) -> list[_AllToAll]:
        """Sends the same tokens' rows of other tensors, such as gradients, a chunk at a time."""
        return [self._dispatch(chunk, self._fill_slots(chunk, sources)) for chunk in self.chunks]

    def send_back(self, chunk: _Chunk, results: Sequence[Tensor], buffers: list[Tensor]) -> _AllToAll:
        """Returns each received row's results to the slot that it came from.

        `buffers` has a tensor for each result, with a row for each slot. The first chunk allocates them.
        """
        slots = self.chunks[-1].slots.stop
        buffers[:] = buffers or [rows.new_empty(slots, rows.shape[1]) for rows in results]
        outputs = [buffer[chunk.slots] for buffer in buffers]
        return _AllToAll(self._group, results, chunk.receive_counts, outputs, chunk.send_counts)

    def combine(self, returned: Tensor, own: Tensor) -> Tensor:
        """Adds to each token's `own` result the rows that were `returned` to its slots."""
        return _gather_rows(returned, self._slots_of_token, own)

    def free_routing(self) -> None:
        """The plan lives until the backward pass, which does not send the routing again."""
        del self._routing

    def _fill_slots(self, chunk: _Chunk, sources: Sequence[Tensor]) -> list[Tensor]:
        return [_gather_rows(source, self._token_of_slot[chunk.slots]) for source in sources]

    def _dispatch(self, chunk: _Chunk, inputs: Sequence[Tensor]) -> _AllToAll:
        outputs = [rows.new_empty(sum(chunk.receive_counts), rows.shape[1]) for rows in inputs]
        return _AllToAll(self._group, inputs, chunk.send_counts, outputs, chunk.receive_counts)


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
        fixed = plan.dispatch_tokens(x) if plan.chunks else None

        # While the fixed chunk travels, this rank's own tokens go through its experts. How many choose them
        # is not known, so their pre-activation is not saved, which would take the worst case's memory.
        own = Choices(choices.experts, choices.weights, choices.first + stage.group.rank() * stage.experts)
        own_result, own_memo = self.local.forward(x, own, residual, saved if stage.next else None)
        computed = [self._compute_received(plan.chunks[0], fixed, saved)] if fixed else []

        # The remainder leaves from the side stream, or it would queue behind all that compute. Memory that
        # this stream allocates is safe to reuse there, since each dispatch first makes it wait for the main.
        plan.wait_for_counts()
        with stage.side_stream:
            remainder = plan.dispatch_tokens(x)
        plan.free_routing()

        # The fixed chunk's results travel back while the remainder is computed.
        returned: list[Tensor] = []
        transfers = [plan.send_back(plan.chunks[0], [y], returned) for y, _ in computed]
        computed.append(self._compute_received(plan.chunks[-1], remainder, saved))
        transfers.append(plan.send_back(plan.chunks[-1], [computed[-1][0]], returned))
        for transfer in transfers:
            transfer.wait()
        return plan.combine(returned[0], own_result), (plan, own_memo, [memo for _, memo in computed])

    def backward(
        self, memo: Any, x: Tensor, grad_y: Tensor, saved: Iterator[Tensor] | None
    ) -> Sequence[Tensor]:
        plan, own_memo, chunk_memos = memo
        dispatched = plan.dispatch_again((grad_y, x) if saved is None else (grad_y,))
        transfers = []
        returned: list[Tensor] = []
        # The wgrad GEMMs run at the end of this block, and so hide the last chunk's way back.
        with self.local.deferred_wgrad():
            own_grads = self.local.backward(own_memo, x, grad_y, saved if self.stage.next else None)
            for chunk, transfer, chunk_memo in zip(plan.chunks, dispatched, chunk_memos, strict=True):
                grad_rows, *sent_again = transfer.wait()
                rows = sent_again[0] if saved is None else next(saved)
                grads = self.local.backward(chunk_memo, rows, grad_rows, saved)
                transfers.append(plan.send_back(chunk, grads, returned))
        for transfer in transfers:
            transfer.wait()
        return [plan.combine(others, own) for others, own in zip(returned, own_grads, strict=True)]

    def deferred_wgrad(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _compute_received(
        self, chunk: _Chunk, transfer: _AllToAll, saved: list[Tensor] | None
    ) -> tuple[Tensor, Any]:
        rows, routing = transfer.wait()
        if saved is not None:
            saved.append(rows)
        weights, experts = routing.chunk(2, 1)
        choices = Choices(experts.int(), weights.contiguous(), _FIRST_RECEIVED_EXPERT, chunk.max_choices)
        return self.local.forward(rows, choices, None, saved)


def _gather_rows(source: Tensor, index: Tensor, base: Tensor | None = None) -> Tensor:
    """For each row of `index`, the sum of the rows of `source` that it names, plus that row of `base`."""
    gathered: Tensor = kernels.gather_rows(source, index, None, base, source.dtype)
    return gathered
