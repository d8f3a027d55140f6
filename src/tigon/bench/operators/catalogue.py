"""The operator benchmarks by name."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from tigon.bench.operators import adamw, attention, delta, experts, loss, norm
from tigon.bench.operators.timing import time_problem
from tigon.bench.options import Options
from tigon.bench.results import OperatorResult
from tigon.runtime.timing import release_memory

PROBLEMS = {
    "loss": loss.problems,
    "experts": experts.problems,
    "expert-shapes": experts.other_shapes,
    "attention": attention.problems,
    "delta": delta.problems,
    "norm": norm.problems,
    "adamw": adamw.problems,
}


def run(names: Sequence[str], options: Options, device: torch.device) -> Iterator[OperatorResult]:
    for name in names:
        for problem in PROBLEMS[name](device):
            yield from time_problem(problem, device, options.peers)
        release_memory(device)
