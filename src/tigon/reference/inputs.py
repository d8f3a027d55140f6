"""Random inputs that the cases share."""

import math

import torch
from torch import Tensor

from tigon import ops
from tigon.reference.compare import Tensors

EPS = 1e-3  # Large enough that leaving it out shows in fp32.
LORA_SCALE = 0.75


def normal(
    device: torch.device, dtype: torch.dtype, *shape: int, scale: float = 1.0, mean: float = 0.0
) -> Tensor:
    # Values are sampled on the CPU unless that is slow, so that a GPU failure can be studied without a GPU.
    source = "cpu" if math.prod(shape) <= 2**22 else device
    return torch.empty(shape, device=source).normal_(mean, scale).to(device, dtype)


def lora_factors(
    device: torch.device,
    dtype: torch.dtype,
    name: str | int,
    in_features: int,
    out_features: int,
    rank: int,
    groups: int = 1,
) -> Tensors:
    if not rank:
        return {}
    return {
        f"a{name}": normal(device, dtype, groups * rank, in_features, scale=in_features**-0.5),
        f"b{name}": normal(device, dtype, out_features, groups * rank, scale=rank**-0.5),
    }


def adapter_of(parameters: Tensors, name: str | int) -> ops.Adapter | None:
    if f"a{name}" not in parameters:
        return None
    return ops.Adapter(parameters[f"a{name}"], parameters[f"b{name}"], LORA_SCALE)
