"""The initial values that transformers gives to the parameters that are not matrices."""

from typing import Any

import torch
from torch import Tensor

from tigon.models.families import NORMS

_DECAY_RATES = (0.01, 16.0)


@torch.no_grad()
def fill_vector(model: Any, name: str, values: Tensor, generator: torch.Generator) -> Tensor:
    """Initialises `values`: norms scale by 1, biases add 0, and the delta rule's decay rates are uniform."""
    owner, _, attribute = name.rpartition(".")
    if attribute == "A_log":
        return values.uniform_(*_DECAY_RATES, generator=generator).log_()
    norm = NORMS.get(type(model.get_submodule(owner)).__name__)
    is_offset = attribute == "bias" or (norm is not None and norm.kind == "rms_from_one")
    return values.fill_(0.0 if is_offset else 1.0)
