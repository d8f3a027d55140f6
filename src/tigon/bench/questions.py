"""Supervised steps on several questions about each page, with shared prefixes and without."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from tigon.bench.failures import attempt
from tigon.bench.options import Options
from tigon.bench.packed_steps import TIMED_STEPS, time_samples
from tigon.bench.results import OURS, Measurement
from tigon.bench.samples import SampleSource
from tigon.bench.weights import model_config
from tigon.bench.workloads import LORA_ON_ALL, PAGE_PROMPT, WARM_UP_STEPS
from tigon.config.step_settings import StepSettings
from tigon.models.architectures import QWEN3_VL_8B

ARCHITECTURE, QUESTION = QWEN3_VL_8B, replace(PAGE_PROMPT, answer=128)
_PAGES, _QUESTIONS, _PAGES_PER_MICRO_BATCH = 4, 5, 2


def run(names: Sequence[str], options: Options, device: torch.device) -> Iterator[Measurement]:
    source, steps = SampleSource(model_config(ARCHITECTURE)), WARM_UP_STEPS + (options.steps or TIMED_STEPS)
    samples = [each for _ in range(_PAGES) for each in source.draw_questions(QUESTION, _QUESTIONS)]
    for shares in (True, False):
        settings = StepSettings(LORA_ON_ALL, precision="pure_bf16", share_prefixes=shares)
        size = _PAGES_PER_MICRO_BATCH * _QUESTIONS
        measure = partial(time_samples, ARCHITECTURE, settings, samples, size, steps, device)
        yield attempt(names[0], OURS, device, measure, setting=None if shares else "share_prefixes: False")
