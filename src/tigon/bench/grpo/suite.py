"""Measures the GRPO workloads that `tigon bench` was asked for."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from tigon.bench.failures import attempt
from tigon.bench.grpo.ours import measure
from tigon.bench.grpo.trl_peer import measure_trl
from tigon.bench.grpo.workloads import GRPO_WORKLOADS
from tigon.bench.options import Options
from tigon.bench.results import OURS, TRL, Measurement


def run(names: Sequence[str], options: Options, device: torch.device) -> Iterator[Measurement]:
    steps = options.steps or 1
    for system in options.systems_among((OURS, TRL)):
        for name in names:
            workload = GRPO_WORKLOADS[name]
            if system == OURS:
                yield attempt(name, OURS, device, partial(measure, workload, device, steps, options.profile))
            else:
                yield attempt(name, TRL, device, partial(measure_trl, workload, device, steps))
