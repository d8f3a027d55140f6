"""Times one system on one case, in this process."""

from __future__ import annotations

import statistics
from dataclasses import replace
from itertools import pairwise

import torch

from tigon.bench.device import Moment, device_name, peak_memory_gib, release_memory, reset_peak_memory
from tigon.bench.failures import report_failure
from tigon.bench.limit import Limit
from tigon.bench.profile import profile_call
from tigon.bench.results import DOES_NOT_FIT, WorkloadResult, spread
from tigon.bench.samples import SampleSource
from tigon.bench.systems import Setting, System
from tigon.bench.weights import random_model
from tigon.bench.workloads import SEED, WARM_UP_STEPS, Case, count_tokens


def measure(system: System, case: Case, device: torch.device, profile: bool = False) -> WorkloadResult:
    """The result of the system's fastest setting, or the reason why it has none."""
    blank = WorkloadResult(
        case.workload.name, system.name, device_name(device), case.fresh_shapes, case.precision
    )

    def attempt(setting: Setting) -> WorkloadResult:
        release_memory(device)
        result = replace(blank, setting=system.describe(case, setting))
        try:
            return _time_steps(system, case, setting, device, profile, result)
        except Exception as error:  # Whatever broke one measurement must not cost the others.
            return replace(result, error=report_failure(error))

    results = []
    for setting in system.settings(case):
        result = attempt(setting)
        if result.error == DOES_NOT_FIT and not setting.checkpointing:
            result = attempt(replace(setting, checkpointing=True))
        results.append(result)
    return max(results, key=lambda result: result.tokens_per_second or 0.0)


def _time_steps(
    system: System, case: Case, setting: Setting, device: torch.device, profile: bool, blank: WorkloadResult
) -> WorkloadResult:
    reset_peak_memory(device)
    model = random_model(case.workload.architecture, device)
    torch.manual_seed(SEED)  # For LoRA's first values.
    trainer = system.trainer(model, case, setting, device)
    shapes = case.step_shapes()
    source = SampleSource(model.config)
    steps = [trainer.prepare(source.draw_step(shape)) for shape in shapes]

    # As in training, the host runs ahead of the device: nothing is read back between steps.
    moments = [Moment(device)]
    outcomes = []
    for step in steps:
        outcomes.append(step())
        moments.append(Moment(device))
    seconds = [start.seconds_until(end) for start, end in pairwise(moments)]

    timed = list(zip(shapes, seconds, strict=True))[WARM_UP_STEPS:]
    rates = [count_tokens(shape) / elapsed for shape, elapsed in timed]
    limit = Limit(model, case.precision)
    return replace(
        blank,
        tokens_per_second=statistics.median(rates),
        spread=spread(rates),
        share_of_limit=statistics.median(limit.seconds(shape) / elapsed for shape, elapsed in timed),
        peak_memory_gib=peak_memory_gib(device),
        first_step_seconds=seconds[0],
        loss=outcomes[0].loss.item(),
        grad_norm=outcomes[0].grad_norm.item(),
        profile=profile_call(steps[-1], device) if profile else None,
    )
