"""Stock transformers models with seeded random weights, the same in every process."""

from __future__ import annotations

import copy
import zlib
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.initialization import no_init_weights

from tigon.bench.workloads import SEED
from tigon.models.architectures import Architecture
from tigon.models.families import spec_of
from tigon.models.initialization import fill_vector

_WEIGHT_STD = 0.02


def model_config(architecture: Architecture) -> Any:
    """Returns transformers' config for an architecture."""
    # transformers edits the nested dictionaries that it is given.
    return AutoConfig.for_model(**copy.deepcopy(architecture))


def empty_model(architecture: Architecture, device: torch.device) -> PreTrainedModel:
    """Allocates bf16 parameters on the device. No cast follows, so the rotary frequencies stay fp32."""
    config = model_config(architecture)
    factory: Any = AutoModelForImageTextToText if spec_of(config).multimodal else AutoModelForCausalLM
    with device, no_init_weights():
        model: PreTrainedModel = factory.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa")
    model.tie_weights()
    return model


def random_model(architecture: Architecture, device: torch.device) -> PreTrainedModel:
    """Returns a bf16 model with random parameters."""
    return fill_randomly(empty_model(architecture, device))


@torch.no_grad()
def fill_randomly(model: PreTrainedModel) -> PreTrainedModel:
    """Draws each parameter from a seed that its name gives, so that every peer gets the same."""
    generator = torch.Generator(model.device)
    for name, parameter in model.named_parameters():
        generator.manual_seed(zlib.crc32(name.encode(), SEED))
        if parameter.ndim >= 2:
            parameter.normal_(std=_WEIGHT_STD, generator=generator)
        else:
            fill_vector(model, name, parameter, generator)
    return model
