"""Forced router balance, for benchmarks: a token's position in its sample decides its experts."""

import math

import torch
from torch import Tensor, nn

from tigon.models.families import spec_of

_BIAS = "tigon_router_bias"
_MASKED = -1e4  # No logit can offset this bias, and every dtype can hold it.


def force_balance(model: nn.Module, sample_length: int, device: torch.device) -> None:
    """Makes every router spread tokens evenly. All samples must have `sample_length` tokens.

    Routing is then the same however a batch is divided.
    """
    spec = spec_of(model)
    dims = spec.dims(model.config)
    bias = torch.full((sample_length, dims.experts), _MASKED, dtype=torch.bfloat16)
    bias = bias.scatter_(1, even_choices(sample_length, dims.experts, dims.top_k), 0).to(device)
    for layer in spec.layers_of(model):
        if spec.experts_of(layer) is not None:
            setattr(spec.mlp_of(layer), _BIAS, bias)


def even_choices(tokens: int, experts: int, top_k: int) -> Tensor:
    """Returns [tokens, top_k] distinct experts for each token. The experts' counts differ by at most one.

    Each round assigns the experts in a new order. In a fixed order a token's experts would lie on the
    fewest ranks or on the most, and a real router's traffic is between the two.
    """
    per_round = math.lcm(experts, top_k)
    rounds = -(-tokens * top_k // per_round)
    orders = torch.rand(rounds, experts, generator=torch.Generator().manual_seed(0)).argsort(stable=True)
    return orders.repeat(1, per_round // experts).view(-1, top_k)[:tokens]


def router_bias(mlp: nn.Module, rows: int, first_row: int) -> Tensor | None:
    """If balance is forced, the bias that masks all logits but those of a row's assigned experts."""
    bias: Tensor | None = vars(mlp).get(_BIAS)
    if bias is None:
        return None
    start = first_row % len(bias)
    if (samples := -(-(start + rows) // len(bias))) > 1:
        bias = bias.repeat(samples, 1)
    return bias[start : start + rows]
