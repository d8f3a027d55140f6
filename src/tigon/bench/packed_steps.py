"""Times Tigon's step on given samples, which every step repeats."""

import statistics
from collections.abc import Sequence
from functools import partial

import torch

from tigon.bench.results import Metrics
from tigon.bench.weights import random_model
from tigon.bench.workloads import SEED, WARM_UP_STEPS, regrouped
from tigon.config.step_settings import StepSettings
from tigon.engine.step import TrainingStep
from tigon.models.architectures import Architecture
from tigon.models.batch import Sample
from tigon.models.prefixes import pack_for_training
from tigon.runtime.timing import peak_memory_gib, time_calls

TIMED_STEPS = 5


def step_metrics(tokens: int, seconds: Sequence[float], grad_norm: float, device: torch.device) -> Metrics:
    """The first step's gradient norm shows that systems agree. DPO's loss would not, being ln 2 in any."""
    step_seconds = statistics.median(seconds)
    return {
        "tokens_per_second": tokens / step_seconds,
        "step_seconds": step_seconds,
        "peak_memory_gib": peak_memory_gib(device),
        "grad_norm": grad_norm,
    }


def time_samples(
    architecture: Architecture,
    settings: StepSettings,
    samples: Sequence[Sample],
    micro_batch_size: int,
    steps: int,
    device: torch.device,
) -> Metrics:
    """`steps` includes those for warm-up."""
    model = random_model(architecture, device)
    micro_batches = regrouped([samples], micro_batch_size)
    batches = [pack_for_training(each, model.config, settings.share_prefixes) for each in micro_batches]
    torch.manual_seed(SEED)
    step = TrainingStep(model, settings, device, batches[0])
    batches = list(map(step.pinned, batches))
    seconds, results = time_calls([partial(step.run, batches, waits_for_update=False)] * steps, device)
    step.wait_for_update()
    tokens = sum(batch.tokens for batch in batches)
    return step_metrics(tokens, seconds[WARM_UP_STEPS:], results[0].grad_norm.item(), device)
