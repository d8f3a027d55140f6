"""Times one reply from the decoder that `tigon generate` runs, its prefill and graph capture included."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tigon.bench.failures import attempt
from tigon.bench.options import Options
from tigon.bench.results import OURS, Measurement, Metrics
from tigon.bench.samples import SampleSource
from tigon.bench.weights import model_config
from tigon.bench.workloads import LORA_ON_ALL, PAGE_PROMPT, SEED
from tigon.checkpoint.load import cast_weights
from tigon.checkpoint.quantize import load_base
from tigon.checkpoint.random_init import RandomInit
from tigon.config.step_settings import StepSettings
from tigon.finetune.lora import add_adapters
from tigon.generate.decoder import Decoder
from tigon.generate.requests import GenerationParams, Prompt
from tigon.models.architectures import QWEN3_VL_8B
from tigon.models.patch.accelerate import accelerate
from tigon.runtime.kernel_trace import profile_call
from tigon.runtime.timing import peak_memory_gib, time_calls

ARCHITECTURE, PROMPT, NEW_TOKENS = QWEN3_VL_8B, PAGE_PROMPT, 256
_SETTINGS = (
    (None, False),
    (None, True),
    (8, True),
    (4, True),
)  # the base's bits, and whether it has an adapter
_SHORT = GenerationParams(8)


def measure(bits: int | None, has_adapter: bool, device: torch.device, profile: bool) -> Metrics:
    config = model_config(ARCHITECTURE)
    model: Any = load_base(RandomInit(config, Path(), torch.bfloat16, device, SEED), config, device, bits, ())
    if has_adapter:
        add_adapters(model, replace(LORA_ON_ALL, base_bits=bits), StepSettings())
    cast_weights(model.to(device).requires_grad_(False), torch.bfloat16, has_masters=True)
    accelerate(model.eval())
    ((sample,),) = SampleSource(config).draw_step((((PROMPT,),),))
    generate = partial(Decoder(model, device, torch.bfloat16).generate, [Prompt(sample, (SEED,))])
    generate(_SHORT)
    (seconds,), _ = time_calls([partial(generate, GenerationParams(NEW_TOKENS))], device)
    return {
        "tokens_per_second": NEW_TOKENS / seconds,
        "peak_memory_gib": peak_memory_gib(device),
        "profile": profile_call(partial(generate, _SHORT), device) if profile else None,
    }


def run(names: Sequence[str], options: Options, device: torch.device) -> Iterator[Measurement]:
    for bits, has_adapter in _SETTINGS:
        reply = partial(measure, bits, has_adapter, device, options.profile)
        yield attempt(names[0], OURS, device, reply, bits=bits or 16, adapter=has_adapter)
