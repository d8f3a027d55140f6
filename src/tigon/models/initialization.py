"""Where transformers starts the parameters that are not matrices."""

from typing import Any

import torch
from torch import Tensor

from tigon.models.spec import NORMS_FROM_ONE

_DECAY_RATES = (0.01, 16.0)


@torch.no_grad()
def fill_vector(model: Any, name: str, values: Tensor, generator: torch.Generator) -> Tensor:
    """Norms scale by 1 and biases add 0. The delta rule's heads forget at rates drawn evenly from a range."""
    owner, _, attribute = name.rpartition(".")
    if attribute == "A_log":
        return values.uniform_(*_DECAY_RATES, generator=generator).log_()
    is_offset = attribute == "bias" or type(model.get_submodule(owner)).__name__ in NORMS_FROM_ONE
    return values.fill_(0.0 if is_offset else 1.0)
