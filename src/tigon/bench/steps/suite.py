"""Turns the options of `tigon bench` into cases of training steps, and measures them."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from tigon.bench.driver import IN_TRAINER, MIN_TIMED_STEPS, TRAINING_STEPS
from tigon.bench.options import Options
from tigon.bench.results import RankResult, WorkloadResult
from tigon.bench.steps.compare import compare
from tigon.bench.workloads import WORKLOADS, Case, OuterTrainer, Precision, shortened


def run(
    names: Sequence[str], options: Options, device: torch.device
) -> Iterator[WorkloadResult | RankResult]:
    cases = [case for name in names for case in _cases_of(name, options)]
    if options.ranks:
        yield from (_measure_one_rank(case, options.ranks, options, device) for case in cases)
        return
    available = IN_TRAINER if cases[0].outer_trainer else TRAINING_STEPS.systems
    yield from compare(options.systems_among(available), cases, device, options.profile, options.precompile)


def _cases_of(name: str, options: Options) -> list[Case]:
    workload = shortened(WORKLOADS[name]) if options.short else WORKLOADS[name]
    precision: Precision = "bf16" if options.master_weights else "pure_bf16"
    outer_trainer: OuterTrainer | None = (
        "Trainer with ZeRO-3" if options.zero3 else "Trainer" if options.in_trainer else None
    )
    both_shapes = options.both_shapes and not workload.always_fresh
    steps, held_sms = options.steps or MIN_TIMED_STEPS, options.held_sms or 0
    return [
        Case(workload, fresh_shapes, precision, steps, outer_trainer, fp8, held_sms, options.expert_load or 1)
        for fresh_shapes in ((False, True) if both_shapes else (options.fresh_shapes,))
        for fp8 in ((False, True) if options.fp8 else (False,))
    ]


def _measure_one_rank(case: Case, ranks: int, options: Options, device: torch.device) -> RankResult:
    # These import transformers, which a process that only waits for its workers does not need.
    from tigon.bench.planning import workload_settings
    from tigon.bench.steps.one_rank import measure_rank
    from tigon.config.load import read_config

    first, *rest = [str(options.config)] if options.config else workload_settings(case)
    config, _ = read_config(Path(first), [*rest, *options.overrides])
    return measure_rank(case, config, ranks, device, options.profile)
