"""LoRA on the whole 30B in a smaller card's memory: `python -m tigon.bench.quantized`."""

import json
import os
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich.console import Console

from tigon.bench.report import profile_table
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
from tigon.runtime.timing import device_name, release_memory, require_gpu, reset_peak_memory, time_in_turn

_CARD_GIB = {4: 23, 8: 44}
_SAMPLE = (Turn((7, 7), prompt=973, answer=3072),)


def measure(
    workload: Workload, bits: int | None, device: torch.device, profile: bool = False
) -> dict[str, Any]:
    """The peak is all that torch reserved, loading included, and CUDA's own context."""
    assert workload.lora
    on_gpu, config = device.type == "cuda", model_config(workload.architecture)
    model = load_base(RandomInit(config, Path(), torch.bfloat16, device, SEED), config, device, bits, ())
    shapes, source = Case(workload).step_shapes(), SampleSource(config)
    steps = [[pack_samples(samples, config) for samples in source.draw_step(shape)] for shape in shapes]
    torch.manual_seed(SEED)
    settings = StepSettings(method=replace(workload.lora, base_bits=bits))
    step = TrainingStep(model, settings, device, steps[0][0])
    steps = [list(map(step.pinned, batches)) for batches in steps]
    seconds, results = time_in_turn((partial(step.run, batches) for batches in steps), device)
    if profile and (kernels := profile_call(lambda: step.run(steps[-1]), device)):
        Console(width=160, stderr=True).print(profile_table(f"{bits or 16} bits", kernels))
    return {
        "gpu": device_name(device),
        "bits": bits or 16,
        "tokens_per_second": count_tokens(shapes[0]) / statistics.median(seconds[WARM_UP_STEPS:]),
        "peak_memory_gib": (torch.cuda.max_memory_reserved(device) + CONTEXT_BYTES) / GIB if on_gpu else None,
        "loss": results[0].loss.item(),
        "setting": str(step.plan(steps[0][0])),
    }


def _main(
    samples: Annotated[int, typer.Option(min=1, help="Of 4,096 tokens each, in a micro-batch.")] = 2,
    profile: Annotated[bool, typer.Option(help="Show the longest kernels of one more step.")] = False,
) -> None:
    os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")  # As `tigon` does.
    workload, device = replace(WORKLOADS["moe-lora"], micro_batch=(_SAMPLE,) * samples), require_gpu()
    total = torch.cuda.get_device_properties(device).total_memory
    for bits in (4, 8, None):
        release_memory(device)
        reset_peak_memory(device)
        share = (_CARD_GIB[bits] * GIB - CONTEXT_BYTES) / total if bits else 1.0
        torch.cuda.set_per_process_memory_fraction(min(1.0, share))
        print(json.dumps(measure(workload, bits, device, profile)), flush=True)


if __name__ == "__main__":
    typer.run(_main)
