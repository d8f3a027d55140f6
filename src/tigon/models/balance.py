"""Forced router balance, for benchmarks: a token's place in its sample decides its experts."""

import math
from typing import Any

import torch
from torch import Tensor, nn

_BIAS = "tigon_router_bias"
_SHUT = -1e4  # No logit makes up for it, and every dtype holds it.


def force_balance(model: nn.Module, sample_length: int, device: torch.device) -> None:
    """Every sample must have that length. Routing is then the same however a batch is divided."""
    text: Any = model.config.get_text_config()  # type: ignore[union-attr, operator]
    chosen = even_choices(sample_length, text.num_experts, text.num_experts_per_tok)
    bias = torch.full((sample_length, text.num_experts), _SHUT, dtype=torch.bfloat16)
    bias = bias.scatter_(1, chosen, 0).to(device)
    for module in model.modules():
        if hasattr(module, "experts"):
            setattr(module, _BIAS, bias)


def even_choices(tokens: int, experts: int, top_k: int) -> Tensor:
    """[tokens, top_k], in which no expert is chosen twice more than another, nor twice by one token.

    Each round deals the experts out in a new order. In a fixed order a token's experts would lie on the
    fewest ranks or on the most, and a real router's traffic is between the two.
    """
    dealt = math.lcm(experts, top_k)
    rounds = -(-tokens * top_k // dealt)
    orders = torch.rand(rounds, experts, generator=torch.Generator().manual_seed(0)).argsort(stable=True)
    return orders.repeat(1, dealt // experts).view(-1, top_k)[:tokens]


def balanced(mlp: nn.Module, logits: Tensor, first_row: int) -> Tensor:
    """Shuts out the experts that are not a row's own. Its own keep their logits, and so their gradients."""
    bias: Tensor | None = getattr(mlp, _BIAS, None)
    if bias is None:
        return logits
    start = first_row % len(bias)
    if (samples := -(-(start + len(logits)) // len(bias))) > 1:
        bias = bias.repeat(samples, 1)
    return logits + bias[start : start + len(logits)]
