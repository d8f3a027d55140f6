"""Times one system on one case, in this process."""

from __future__ import annotations

import statistics
from collections.abc import Iterable
from dataclasses import replace

import torch

from tigon.bench.device import kernel_path_of
from tigon.bench.failures import report_failure
from tigon.bench.held_sms import with_held_sms
from tigon.bench.limit import Limit
from tigon.bench.results import DOES_NOT_FIT, TimedSteps, WorkloadResult, spread
from tigon.bench.samples import SampleSource, StepSamples
from tigon.bench.systems import Setting, System
from tigon.bench.systems.base import TrainingLoop, step_settings
from tigon.bench.workloads import SEED, WARM_UP_STEPS, Case, count_tokens
from tigon.ops.sm_margin import leaving_sms_for
from tigon.profile.stock_loop import prepare_stock_model
from tigon.runtime.kernel_trace import profile_call
from tigon.runtime.timing import device_name, peak_memory_gib, release_memory, reset_peak_memory, time_calls


def measure(system: System, case: Case, device: torch.device, profile: bool = False) -> WorkloadResult:
    """Returns the result of the system's fastest setting, or the reason why it has none."""
    blank = WorkloadResult(
        case.workload.name,
        system.name,
        device_name(device),
        case.fresh_shapes,
        case.precision,
        host=case.outer_trainer,
        fp8=case.fp8,
        kernel_path=kernel_path_of(system.name, device),
        held_sms=case.held_sms,
    )

    def attempt(setting: Setting) -> WorkloadResult:
        release_memory(device)
        result = replace(blank, setting=system.describe(case, setting))
        try:
            with leaving_sms_for(case.held_sms):
                return _time_steps(system, case, setting, device, profile, result)
        except Exception as error:  # Whatever broke one measurement must not cost the others.
            return replace(result, error=report_failure(error))

    results = []
    for setting in [Setting()] if case.outer_trainer else system.settings(case):
        result = attempt(setting)
        if result.error == DOES_NOT_FIT and not setting.checkpointing:
            result = attempt(replace(setting, checkpointing=True))
        results.append(result)
    return max(results, key=lambda result: result.tokens_per_second or 0.0)


def _time_steps(
    system: System, case: Case, setting: Setting, device: torch.device, profile: bool, blank: WorkloadResult
) -> WorkloadResult:
    reset_peak_memory(device)
    model = system.model(case, device)
    torch.manual_seed(SEED)  # This seeds LoRA's initial values.
    shapes, source = case.step_shapes(), SampleSource(model.config)
    steps = (source.draw_step(shape) for shape in shapes)
    if case.outer_trainer:
        from tigon.bench.steps.in_trainer import time_in_trainer

        prepare_stock_model(model, step_settings(case), setting.checkpointing)
        # The FLOPs are counted before ZeRO-3 hides the parameters' shapes.
        limit = Limit(model, case.precision)
        run = time_in_trainer(system.name, model, case, list(steps), device, profile)
    else:
        run = _time_own_loop(system.trainer(model, case, setting, device), steps, case, device, profile)
        limit = Limit(model, case.precision)

    timed = list(zip(shapes, run.seconds, strict=True))[WARM_UP_STEPS:]
    rates = [count_tokens(shape) / elapsed for shape, elapsed in timed]
    return replace(
        blank,
        tokens_per_second=statistics.median(rates),
        spread=spread(rates),
        share_of_limit=statistics.median(limit.seconds(shape) / elapsed for shape, elapsed in timed),
        peak_memory_gib=peak_memory_gib(device),
        first_step_seconds=run.seconds[0],
        loss=run.loss,
        grad_norm=run.grad_norm,
        profile=run.profile,
    )


def _time_own_loop(
    trainer: TrainingLoop, samples: Iterable[StepSamples], case: Case, device: torch.device, profile: bool
) -> TimedSteps:
    steps = [trainer.prepare(step) for step in samples]
    steps[WARM_UP_STEPS:] = [with_held_sms(step, case.held_sms, device) for step in steps[WARM_UP_STEPS:]]
    seconds, outputs = time_calls(steps, device)
    return TimedSteps(
        seconds,
        outputs[0].loss.item(),
        outputs[0].grad_norm.item(),
        profile_call(steps[-1], device) if profile else None,
    )
