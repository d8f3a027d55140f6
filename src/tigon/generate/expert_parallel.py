"""Decoding under expert parallelism. Messages have a fixed size, so no token count is read back."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from tigon.generate.decoder import DecodeGroup
from tigon.models.parallel_context import ParallelContext
from tigon.ops.decoding import RunExperts
from tigon.ops.experts import Choices
from tigon.ops.library import kernels
from tigon.parallel.token_dispatch import DispatchStage
from tigon.runtime.host_group import HostGroup


class ExpertDecodeGroup(DecodeGroup):
    """The ranks over which one copy of the experts is spread."""

    def __init__(self, stage: DispatchStage, ranks: int, host_group: HostGroup) -> None:
        self._stage, self.expert_ranks, self._host_group = stage, ranks, host_group
        self.can_capture = dist.get_backend(stage.group) != "gloo"

    def all_max(self, *numbers: int) -> Sequence[int]:
        return [max(each) for each in zip(*self._host_group.gather(numbers), strict=True)]

    def parallel_context(self, max_tokens: int) -> ParallelContext:
        return _ExpertDecodeContext(self._stage, max_tokens)


class _ExpertDecodeContext(ParallelContext):
    """A prefill dispatches its tokens as training does. A decode step all-gathers its few tokens instead."""

    def __init__(self, stage: DispatchStage, rows: int) -> None:
        self._stage, self.dispatcher = stage, stage.dispatcher(rows)

    def dispatch_decoding(self, run_experts: RunExperts) -> RunExperts:
        return _across_ranks(self._stage, run_experts)


def _across_ranks(stage: DispatchStage | None, run_experts: RunExperts) -> RunExperts:
    return run_experts if stage is None else partial(_exchange, stage, _across_ranks(stage.next, run_experts))


def _exchange(
    stage: DispatchStage, run_experts: RunExperts, x: Tensor, choices: Choices, residual: Tensor | None
) -> Tensor:
    """All-gathers the tokens, runs this rank's experts on them, and sums the results where each began."""
    group, rows, parts = stage.group, len(x), (x, choices.experts, choices.weights)
    local = torch.cat([part.view(torch.uint8) for part in parts], 1)
    gathered = local.new_empty(group.size() * rows, local.shape[1])
    dist.all_gather_into_tensor(gathered, local, group)
    pieces = gathered.split([part[0].nbytes for part in parts], 1)
    tokens, chosen, weights = (piece.view(part.dtype) for piece, part in zip(pieces, parts, strict=True))
    partial_sums = run_experts(
        tokens, Choices(chosen, weights, choices.first + group.rank() * stage.experts), None
    )
    returned = torch.empty_like(partial_sums)
    dist.all_to_all_single(returned, partial_sums, group=group)
    sources = torch.arange(len(returned), dtype=torch.int32, device=x.device).view(-1, rows).T
    summed: Tensor = kernels.gather_rows(returned, sources, None, residual, x.dtype)
    return summed
