"""Times LoRA on the whole 30B with a quantised base, within the memory of a smaller GPU."""

import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from tigon.bench.failures import attempt
from tigon.bench.options import Options
from tigon.bench.results import OURS, Measurement, Metrics
from tigon.bench.samples import SampleSource
from tigon.bench.weights import model_config
from tigon.bench.workloads import SEED, WARM_UP_STEPS, WORKLOADS, Case, Turn, Workload, count_tokens
from tigon.checkpoint.quantize import load_base
from tigon.checkpoint.random_init import RandomInit
from tigon.config.step_settings import StepSettings
from tigon.engine.step import TrainingStep
from tigon.models.batch import pack_samples
from tigon.plan.cluster import CONTEXT_BYTES, GIB
from tigon.runtime.kernel_trace import profile_call
from tigon.runtime.timing import time_calls

_ALLOWED_GIB = {4: 23, 8: 44, None: None}  # The keys are bits, and None is the bf16 base.
_TIMED_STEPS = 5
SAMPLE = (Turn((7, 7), prompt=973, answer=3072),)


def measure(
    workload: Workload,
    bits: int | None,
    device: torch.device,
    profile: bool = False,
    timed_steps: int = _TIMED_STEPS,
) -> Metrics:
    """Times the workload on a base of `bits`.

    The peak is all that torch reserved, loading included, plus the CUDA context.
    """
    assert workload.lora
    on_gpu, config = device.type == "cuda", model_config(workload.architecture)
    model = load_base(RandomInit(config, Path(), torch.bfloat16, device, SEED), config, device, bits, ())
    shapes, source = Case(workload, steps=timed_steps).step_shapes(), SampleSource(config)
    steps = [[pack_samples(samples, config) for samples in source.draw_step(shape)] for shape in shapes]
    torch.manual_seed(SEED)
    settings = StepSettings(method=replace(workload.lora, base_bits=bits))
    step = TrainingStep(model, settings, device, steps[0][0])
    steps = [list(map(step.pinned, batches)) for batches in steps]
    seconds, results = time_calls((partial(step.run, batches) for batches in steps), device)
    metrics = {
        "tokens_per_second": count_tokens(shapes[0]) / statistics.median(seconds[WARM_UP_STEPS:]),
        "peak_memory_gib": (torch.cuda.max_memory_reserved(device) + CONTEXT_BYTES) / GIB if on_gpu else None,
        "loss": results[0].loss.item(),
        "setting": str(step.plan(steps[0][0])),
    }
    return metrics | {"profile": profile_call(partial(step.run, steps[-1]), device) if profile else None}


def run(names: Sequence[str], options: Options, device: torch.device) -> Iterator[Measurement]:
    workload = replace(WORKLOADS["moe-lora"], micro_batch=(SAMPLE,) * (options.samples or 2))
    for bits, allowed_gib in _ALLOWED_GIB.items():
        with _memory_capped(allowed_gib, device):
            lora_step = partial(
                measure, workload, bits, device, options.profile, options.steps or _TIMED_STEPS
            )
            result = attempt("quantized", OURS, device, lora_step, bits=bits or 16, allowed_gib=allowed_gib)
        yield result


@contextmanager
def _memory_capped(gib: int | None, device: torch.device) -> Iterator[None]:
    """Leaves torch only what a GPU of that size would have beside its CUDA context."""
    if gib is None or device.type != "cuda":
        yield
        return
    total = torch.cuda.get_device_properties(device).total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, (gib * GIB - CONTEXT_BYTES) / total))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
