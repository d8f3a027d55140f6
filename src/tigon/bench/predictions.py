"""Compares the planner's predictions of time and memory with this GPU.

Each setting runs as it is defined, and then with every other micro-batch size, to check the choice of `auto`.
"""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from tigon.bench.architectures import with_text_layers
from tigon.bench.failures import attempt
from tigon.bench.options import Options
from tigon.bench.planning import planned
from tigon.bench.results import OURS, Measurement, Metrics
from tigon.bench.samples import SampleSource
from tigon.bench.weights import random_model
from tigon.bench.workloads import WARM_UP_STEPS, WORKLOADS, Case, Turn, Workload, regrouped
from tigon.config.step_settings import Lora
from tigon.engine.step import TrainingStep
from tigon.engine.step_queue import frozen_gc
from tigon.errors import TigonError, is_out_of_memory
from tigon.models import architectures
from tigon.models.batch import PackedBatch, pack_samples
from tigon.plan.cluster import GIB, Cluster, local_cluster
from tigon.plan.resolve import Resolved
from tigon.runtime.timing import peak_memory_gib, release_memory, reset_peak_memory, time_calls

# A GPU takes about a second to fall to the clock that its power limit allows.
_LEAST_SECONDS = 2.0
_LEAST_STEPS = 2

# The planner's constants were fitted to these settings.
FITTED = {
    name: Case(WORKLOADS[name]) for name in ("moe-full", "moe-lora", "vl-dense", "llama-1b", "hybrid-moe")
}
FITTED["vl-2b-tiny"] = Case(
    Workload("vl-2b-tiny", architectures.QWEN3_VL_2B, ((Turn((16, 16), prompt=100, answer=340),),), 16),
    precision="bf16",
)
# No constant of the planner comes from these models.
HELD_OUT = {
    case.workload.name: case
    for case in (
        Case(
            Workload(
                "vl-8b-lora",
                architectures.QWEN3_VL_8B,
                ((Turn((24, 24), prompt=200, answer=800),),) * 2,
                freeze_vision_tower=True,
                lora=Lora(rank=16, alpha=32),
            )
        ),
        Case(
            Workload(
                "vl-32b-short",
                with_text_layers(architectures.QWEN3_VL_32B, 4),
                ((Turn((12, 12), prompt=150, answer=600),),) * 2,
                freeze_vision_tower=True,
            ),
            precision="bf16",
        ),
        Case(Workload("llama-8b-long", architectures.LLAMA_3_1_8B, ((Turn(None, 0, 16384),),), 1)),
        Case(
            Workload(
                "hybrid-27b",
                with_text_layers(architectures.QWEN3_5_27B, 8),
                ((Turn((14, 14), prompt=1000, answer=2898),),) * 2,
                micro_batches_per_step=2,
            )
        ),
        Case(
            Workload(
                "moe-235b",
                with_text_layers(architectures.QWEN3_VL_235B_A22B, 2),
                ((Turn((10, 10), prompt=410, answer=1536),) * 2,),
                freeze_vision_tower=True,
            )
        ),
    )
}


class Measured(NamedTuple):
    """A step's median time and its peak memory."""

    seconds: float
    peak_gib: float


def compare(case: Case, cluster: Cluster, device: torch.device) -> Metrics:
    """Returns the predicted and the measured metrics of a case, and of the alternatives to `auto`."""
    as_defined, auto = (
        planned(case, cluster, micro_batch_size=len(case.workload.micro_batch)),
        planned(case, cluster),
    )
    assert as_defined.choice and auto.choice
    tried = {size: _measure(case, auto, size, device) for size in auto.batch.sizes}
    own, chosen = tried[as_defined.micro_batch_size], tried[auto.micro_batch_size]
    others = {f"micro-batch {size}": each.seconds for size, each in sorted(tried.items()) if each}
    for level in ("mlp", "products") if "no GEMM" not in auto.choice.memory_summary else ():
        forced = planned(
            case, cluster, recompute=level, offload="none", micro_batch_size=auto.micro_batch_size
        )
        fits = forced.choice and forced.choice.fits
        if fits and (result := _measure(case, forced, auto.micro_batch_size, device)):
            others[f"recompute: {level}"] = result.seconds
    return {
        "predicted_gib": as_defined.choice.peak_bytes / GIB,
        "measured_gib": own and own.peak_gib,
        "predicted_seconds": as_defined.choice.step_seconds,
        "measured_seconds": own and own.seconds,
        "auto": f"micro-batch {auto.micro_batch_size}; {auto.choice.memory_summary}",
        "auto_micro_batch_size": auto.micro_batch_size,
        "auto_predicted": Measured(auto.choice.step_seconds, auto.choice.peak_bytes / GIB),
        "auto_measured": chosen,
        "auto_over_best": chosen and chosen.seconds / min(others.values()),
        "tried": others,
    }


def _measure(case: Case, resolved: Resolved, size: int, device: torch.device) -> Measured | None:
    """Times the case in micro-batches of `size` samples. Returns None if it runs out of memory."""
    release_memory(device)
    model = random_model(case.workload.architecture, device)
    samples = SampleSource(model.config).draw_step(regrouped(case.step_shapes()[0], size))
    batches = [pack_samples(micro_batch, model.config) for micro_batch in samples]
    batches = [batch.pin_memory() for batch in batches] if device.type == "cuda" else batches
    step = TrainingStep(model, resolved.settings, device, max(batches, key=lambda batch: batch.tokens))
    try:
        return _time(step, batches, device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return None


def _time(step: TrainingStep, batches: Sequence[PackedBatch], device: torch.device) -> Measured:
    def run(steps: int) -> list[float]:
        # As in `tigon train`, but an update on the host must not run on into the next step's time.
        one = partial(step.run, batches, waits_for_update=step.offloads_optimizer)
        return time_calls([one] * steps, device)[0]

    reset_peak_memory(device)
    with frozen_gc():
        first = run(WARM_UP_STEPS)[-1]
        seconds = run(max(_LEAST_STEPS, round(_LEAST_SECONDS / first)))
    return Measured(statistics.median(seconds), peak_memory_gib(device) or 0.0)


def run(names: Sequence[str], options: Options, device: torch.device) -> Iterator[Measurement]:
    cases = FITTED | HELD_OUT
    if unknown := [name for name in options.setting or () if name not in cases]:
        raise TigonError(f"Unknown setting {unknown[0]!r}. Choose from {', '.join(cases)}.")
    release_memory(device)
    cluster = local_cluster(device, 1, 1)
    assert cluster
    for fp8 in (False, True) if options.fp8 else (False,):
        for name in options.setting or cases:
            measure = partial(compare, replace(cases[name], fp8=fp8), cluster, device)
            yield attempt("predictions", OURS, device, measure, setting=name, fp8=fp8)
