"""Decoding with the experts spread over ranks. Messages have one size, so no host waits for a count."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from tigon.generate.decoder import DecodeGroup
from tigon.models.parallel_context import ParallelContext
from tigon.ops.decoding import Serve
from tigon.ops.experts import Choices
from tigon.ops.library import kernels
from tigon.parallel.token_dispatch import AllToAllStage
from tigon.runtime.host_group import HostGroup


class ExpertDecodeGroup(DecodeGroup):
    def __init__(self, hop: AllToAllStage, ranks: int, host_group: HostGroup) -> None:
        self._hop, self.expert_ranks, self._host_group = hop, ranks, host_group
        self.can_replay = dist.get_backend(hop.group) != "gloo"

    def most(self, *numbers: int) -> Sequence[int]:
        return [max(each) for each in zip(*self._host_group.gather(numbers), strict=True)]

    def peers(self, rows: int) -> ParallelContext:
        return _Pooling(self._hop, rows)


class _Pooling(ParallelContext):
    def __init__(self, hop: AllToAllStage, rows: int) -> None:
        self._hop, self.mixing = hop, hop.mixing(rows)

    def pooled(self, serve: Serve) -> Serve:
        return _through(self._hop, serve)


def _through(hop: AllToAllStage | None, serve: Serve) -> Serve:
    return serve if hop is None else partial(_exchange, hop, _through(hop.next, serve))


def _exchange(
    hop: AllToAllStage, serve: Serve, x: Tensor, choices: Choices, residual: Tensor | None
) -> Tensor:
    """Every rank gets all rows, and sends each its experts' part of their sum."""
    group, rows, parts = hop.group, len(x), (x, choices.experts, choices.weights)
    own = torch.cat([part.view(torch.uint8) for part in parts], 1)
    every = own.new_empty(group.size() * rows, own.shape[1])
    dist.all_gather_into_tensor(every, own, group)
    pieces = every.split([part[0].nbytes for part in parts], 1)
    tokens, chosen, weights = (piece.view(part.dtype) for piece, part in zip(pieces, parts, strict=True))
    served = serve(tokens, Choices(chosen, weights, choices.first + group.rank() * hop.experts), None)
    returned = torch.empty_like(served)
    dist.all_to_all_single(returned, served, group=group)
    sources = torch.arange(len(returned), dtype=torch.int32, device=x.device).view(-1, rows).T
    summed: Tensor = kernels.gather_rows(returned, sources, None, residual, x.dtype)
    return summed
