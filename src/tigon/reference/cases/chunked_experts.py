"""The experts on several runs of the tokens in turn, as the waves of expert parallelism reach them."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from tigon import ops
from tigon.ops.experts import Choices, ExpertExecutor
from tigon.ops.fp8.state import Fp8
from tigon.reference.cases.experts import experts_case, random_choices
from tigon.reference.compare import Case


@dataclass
class _InParts:
    parts: Sequence[slice]
    own: ExpertExecutor

    def forward(
        self, x: Tensor, choices: Choices, residual: Tensor | None, kept: list[Tensor] | None
    ) -> tuple[Tensor, Any]:
        served = [
            self.own.forward(x[part], Choices(choices.experts[part], choices.weights[part]), None, kept)
            for part in self.parts
        ]
        return torch.cat([y for y, _ in served]), [memo for _, memo in served]

    def backward(
        self, memo: Any, x: Tensor, grad_y: Tensor, kept: Iterator[Tensor] | None
    ) -> Sequence[Tensor]:
        with self.together():
            grads = [
                self.own.backward(own_memo, x[part], grad_y[part], kept)
                for part, own_memo in zip(self.parts, memo, strict=True)
            ]
        return [torch.cat(each) for each in zip(*grads, strict=True)]

    def together(self) -> AbstractContextManager[None]:
        return self.own.together()


def in_parts(
    chosen: Tensor,
    parts: Sequence[slice],
    x: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    fp8: Fp8 | None = None,
) -> Tensor:
    return ops.experts(
        x, chosen, weights, gate_up, down, dispatcher=lambda own: _InParts(parts, own), fp8=fp8
    )


def waves_case(
    device: torch.device,
    dtype: torch.dtype,
    cuts: Sequence[int],
    width: int,
    inner: int,
    fp8: Fp8 | None = None,
) -> Case:
    """1,100 tokens, parted at `cuts`."""
    chosen = random_choices(1100, 6, 2, skew=6.0).to(device)
    parts = [slice(*ends) for ends in pairwise((0, *cuts, len(chosen)))]
    case = experts_case(device, dtype, chosen, 6, width, inner, fp8=fp8)
    return replace(case, ours=lambda **inputs: {"y": in_parts(chosen, parts, **inputs, fp8=fp8)})
