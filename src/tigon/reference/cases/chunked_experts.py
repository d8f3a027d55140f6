"""The experts on several chunks of the tokens in turn, as in expert parallelism."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tigon import ops
from tigon.ops.experts import Choices, ExpertExecutor
from tigon.ops.fp8.state import Fp8State
from tigon.reference.cases.experts import experts_case, random_choices
from tigon.reference.compare import Case


@dataclass
class _ChunkedExperts:
    chunks: Sequence[slice]
    local: ExpertExecutor

    def forward(
        self, x: Tensor, choices: Choices, residual: Tensor | None, saved: list[Tensor] | None
    ) -> tuple[Tensor, Any]:
        results = [
            self.local.forward(x[chunk], Choices(choices.experts[chunk], choices.weights[chunk]), None, saved)
            for chunk in self.chunks
        ]
        return torch.cat([y for y, _ in results]), [memo for _, memo in results]

    def backward(
        self, memo: Any, x: Tensor, grad_y: Tensor, saved: Iterator[Tensor] | None
    ) -> Sequence[Tensor]:
        with self.deferred_wgrad():
            grads = [
                self.local.backward(chunk_memo, x[chunk], grad_y[chunk], saved)
                for chunk, chunk_memo in zip(self.chunks, memo, strict=True)
            ]
        return [torch.cat(each) for each in zip(*grads, strict=True)]

    def deferred_wgrad(self) -> AbstractContextManager[None]:
        return self.local.deferred_wgrad()


def in_chunks(
    chosen: Tensor,
    chunks: Sequence[slice],
    x: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    fp8: Fp8State | None = None,
) -> Tensor:
    return ops.experts(
        x, chosen, weights, gate_up, down, dispatcher=lambda local: _ChunkedExperts(chunks, local), fp8=fp8
    )


def chunked_experts_case(
    device: torch.device,
    dtype: torch.dtype,
    cuts: Sequence[int],
    width: int,
    inner: int,
    fp8: Fp8State | None = None,
) -> Case:
    """Builds a case of 1,100 tokens, split into chunks at `cuts`."""
    chosen = random_choices(1100, 6, 2, skew=6.0).to(device)
    chunks = [slice(*ends) for ends in pairwise((0, *cuts, len(chosen)))]
    case = experts_case(device, dtype, chosen, 6, width, inner, fp8=fp8)
    return replace(case, ours=lambda **inputs: {"y": in_chunks(chosen, chunks, **inputs, fp8=fp8)})
