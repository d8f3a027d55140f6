"""Stock transformers models with seeded random weights, the same in every process."""

from __future__ import annotations

import copy
import zlib
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.initialization import no_init_weights

from tigon.bench.architectures import Architecture
from tigon.bench.workloads import SEED
from tigon.models.initialization import fill_vector

_WEIGHT_STD = 0.02


def model_config(architecture: Architecture) -> Any:
    # transformers edits the nested dictionaries that it is given.
    return AutoConfig.for_model(**copy.deepcopy(architecture))


def empty_model(architecture: Architecture, device: torch.device) -> PreTrainedModel:
    """Allocates bf16 parameters on the device. No cast follows, so the rotary frequencies stay fp32."""
    factory: Any = AutoModelForImageTextToText if "vision_config" in architecture else AutoModelForCausalLM
    with device, no_init_weights():
        model: PreTrainedModel = factory.from_config(
            model_config(architecture), dtype=torch.bfloat16, attn_implementation="sdpa"
        )
    model.tie_weights()
    return model


@torch.no_grad()
def random_model(architecture: Architecture, device: torch.device) -> PreTrainedModel:
    """Each parameter is seeded by its name, so a peer that swaps module classes gets the same values."""
    model = empty_model(architecture, device)
    generator = torch.Generator(device)
    for name, parameter in model.named_parameters():
        generator.manual_seed(zlib.crc32(name.encode(), SEED))
        if parameter.ndim >= 2:
            parameter.normal_(std=_WEIGHT_STD, generator=generator)
        else:
            fill_vector(model, name, parameter, generator)
    return model
