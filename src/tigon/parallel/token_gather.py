"""Expert parallelism by all-gather, for ranks so few that a token chooses most of them.

Every rank gathers all ranks' tokens, and its grouped GEMMs read by index those that have chosen its experts.
A reduce-scatter then sums the results on each token's own rank. No size depends on the routing, so the host
never waits for the GPU, no token is dropped, and skewed routing takes no more memory than even routing.

The rows go in chunks, so that the transfers overlap with compute:

    compute                    | experts 0 | experts 1           | experts 2 |
    communication   gather 0   | gather 1  | gather 2, scatter 0 | scatter 1 | scatter 2

A chunk has slots for the worst routing, which the kernels skip if they stay empty. Saving those for every
layer would take too much memory, so the backward pass recomputes the first GEMM. It has the same timeline,
and its wgrad GEMMs hide the last reduce-scatter.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.nn.functional import pad

from tigon.ops.experts import Choices, ExpertExecutor, TokenDispatcher
from tigon.ops.library import kernels
from tigon.parallel import transfers
from tigon.parallel.transfers import Transfer

Chunk = TypeVar("Chunk")
Started = TypeVar("Started")

_CHUNKS_PER_WGRAD = 3  # csrc/layers/moe/footprint.h
_PREFETCHED = 2  # The chunks that are gathered ahead of the experts.
_NO_EXPERT = -1


@dataclass(frozen=True)
class AllGatherStage:
    """The whole dispatch, over a `group` whose ranks each hold so many `experts`."""

    group: ProcessGroup
    experts: int
    next: None = None

    def dispatcher(self, tokens: int) -> TokenDispatcher:
        """Returns a function that extends a rank's own experts to those of all ranks.

        All ranks must give the same number of `tokens`, and none may have more.
        """
        return partial(_GatheredExperts, self, tokens)


@dataclass(frozen=True)
class _GatheredExperts:
    """An `ExpertExecutor` for the experts of all ranks. `local` runs this rank's part of them.

    If `saved` is given, the gathered tokens are saved in it. Otherwise the backward pass gathers them again.
    """

    stage: AllGatherStage
    tokens: int
    local: ExpertExecutor

    def forward(
        self, x: Tensor, choices: Choices, residual: Tensor | None, saved: list[Tensor] | None
    ) -> tuple[Tensor, Any]:
        group, top_k = self.stage.group, choices.experts.shape[1]
        size, first = self._chunk_rows(top_k), choices.first + group.rank() * self.stage.experts
        routing = [self._padded(choices.experts, _NO_EXPERT), self._padded(choices.weights).view(torch.int32)]
        routing_transfer = transfers.all_gather(group, torch.stack(routing)[None])
        chunks = _Prefetcher(partial(transfers.all_gather, group), self._padded(x).split(size))
        routings = routing_transfer.wait().split(size, 2)

        y, memos = x.new_empty(self.tokens, x.shape[1]), []
        scatters: deque[Transfer] = deque()
        for chunk_routing, out in zip(routings, y.split(size), strict=True):
            experts, weights = (each.reshape(-1, top_k) for each in chunk_routing.unbind(1))
            rows = chunks.take().wait()
            if saved is not None:
                saved.append(rows)
            chosen = Choices(experts, weights.view(torch.float32), first)
            partial_sums, memo = self.local.forward(rows, chosen, None, None)
            memos.append(memo)
            chunks.refill()
            _scatter(group, partial_sums, out, scatters)
        for transfer in scatters:
            transfer.wait()
        return y[: len(x)] if residual is None else residual + y[: len(x)], (size, memos)

    def backward(
        self, memo: Any, x: Tensor, grad_y: Tensor, saved: Iterator[Tensor] | None
    ) -> Sequence[Tensor]:
        group, (size, memos) = self.stage.group, memo
        sources = [self._padded(each) for each in ([grad_y.to(x.dtype)] + [x] * (saved is None))]
        chunks = _Prefetcher(
            lambda rows: [transfers.all_gather(group, each) for each in rows],
            list(zip(*(each.split(size) for each in sources), strict=True)),
        )
        grad_x, grad_weights = x.new_empty(self.tokens, x.shape[1]), []
        scatters: deque[Transfer] = deque()
        work = zip(memos, grad_x.split(size), strict=True)
        while sharing_wgrad := list(islice(work, _CHUNKS_PER_WGRAD)):
            with self.local.deferred_wgrad() if len(sharing_wgrad) > 1 else nullcontext():
                for chunk_memo, out in sharing_wgrad:
                    grad_rows, *gathered_again = (transfer.wait() for transfer in chunks.take())
                    rows = gathered_again[0] if saved is None else next(saved)
                    partial_sums, of_weights = self.local.backward(chunk_memo, rows, grad_rows, None)
                    grad_weights.append(of_weights.unflatten(0, (group.size(), -1)))
                    chunks.refill()
                    _scatter(group, partial_sums, out, scatters)
                if len(grad_weights) == len(memos):
                    scatters.append(transfers.reduce_scatter(group, torch.cat(grad_weights, 1).flatten(0, 1)))
        *_, summed_grad_weights = (transfer.wait() for transfer in scatters)
        return grad_x[: len(x)], summed_grad_weights[: len(x)]

    def deferred_wgrad(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _chunk_rows(self, top_k: int) -> int:
        chunks: int = kernels.token_gather_chunks(self.tokens, self.stage.group.size(), top_k)
        return -(-self.tokens // chunks)

    def _padded(self, rows: Tensor, value: int = 0) -> Tensor:
        missing = self.tokens - len(rows)
        assert missing >= 0, "The ranks have agreed on fewer tokens than this one has."
        return pad(rows.detach(), (0, 0, 0, missing), value=value) if missing else rows.detach().contiguous()


class _Prefetcher(Generic[Chunk, Started]):
    """Keeps the transfers of the next few chunks started."""

    def __init__(self, start: Callable[[Chunk], Started], chunks: Sequence[Chunk]) -> None:
        self._waiting = map(start, chunks)
        self._started = deque(islice(self._waiting, _PREFETCHED))

    def take(self) -> Started:
        return self._started.popleft()

    def refill(self) -> None:
        self._started.extend(islice(self._waiting, 1))


def _scatter(group: ProcessGroup, partial_sums: Tensor, out: Tensor, in_flight: deque[Transfer]) -> None:
    """Starts to sum a chunk's results, and frees those that have had two chunks' time to leave."""
    in_flight.append(transfers.reduce_scatter(group, partial_sums.contiguous(), out))
    if len(in_flight) > _PREFETCHED:
        in_flight.popleft().wait()
