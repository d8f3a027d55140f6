"""What stock transformers computes on the CPU, one sample at a time."""

import copy
from dataclasses import dataclass
from functools import cache

import torch
from torch.nn.functional import cross_entropy, one_hot

from support.chats import IGNORED, long_chats, mixed_chats
from support.families import MOE, build, cast_weights, round_weights, separate_routing
from support.hosts.layouts import one_row, without


@dataclass(frozen=True)
class Reference:
    loss: float
    gradients: dict[str, torch.Tensor]  # Of the trainable parameters that the loss reaches.
    logits: list[torch.Tensor]  # [tokens, vocabulary] for each chat.
    token_losses: torch.Tensor  # [labelled tokens]


def stock_copy(model, dtype=torch.float64):
    """A copy of a model that is not yet accelerated, with its experts in a plain loop."""
    twin = cast_weights(copy.deepcopy(model), dtype)
    if twin.config.model_type in MOE:
        twin.set_experts_implementation("eager")
    return twin


def run_stock(model, chats, *, dtype=torch.float64, autocast=None, label_smoothing=0.0, router_loss=None):
    """The mean loss over all labelled tokens, and its gradients. `model` is left as it is.

    `router_loss` gives a term to add, from the router logits of each chat: [layers, tokens, experts].
    """
    twin = stock_copy(model, dtype)
    options = {"use_cache": False} | ({"output_router_logits": True} if router_loss else {})
    with torch.autocast("cpu", autocast, enabled=autocast is not None):
        outputs = [twin(**without(one_row([chat]), "labels"), **options) for chat in chats]
    logits = [output.logits[0].double() for output in outputs]
    targets = torch.cat([chat.labels[1:] for chat in chats])
    scores = torch.cat([rows[:-1] for rows in logits])
    losses = cross_entropy(scores, targets, reduction="none", label_smoothing=label_smoothing)
    losses = losses[targets != IGNORED]
    loss = losses.mean()
    if router_loss:
        loss = loss + router_loss([torch.stack(output.router_logits) for output in outputs])
    loss.backward()
    return Reference(loss.item(), gradients_of(twin), [rows.detach() for rows in logits], losses.detach())


def gradients_of(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def balance_loss(router_logits, top_k):
    """Experts x the sum over experts of (share of tokens that choose it) x (its mean probability)."""
    experts = router_logits.shape[-1]
    probabilities = router_logits.softmax(dim=-1)
    chosen = one_hot(probabilities.topk(top_k).indices, experts).sum(dim=1).double()
    return experts * (chosen.mean(dim=0) * probabilities.mean(dim=0)).sum()


@cache
def mixed_reference(family):
    """The family's default model on its mixed chats."""
    return run_stock(build(family), mixed_chats(family))


def wide_model(family, dtype):
    """A wide fp32 model whose weights and routing are the same in `dtype`."""
    return round_weights(separate_routing(build(family, wide=True)), dtype)


def run_stock_wide(family, dtype, computed_in, autocast=False, batch=0):
    """`wide_model` on a batch of long chats."""
    precision = {"dtype": torch.float32, "autocast": computed_in} if autocast else {"dtype": computed_in}
    return run_stock(wide_model(family, dtype), long_chats(family, batch), **precision)


@cache
def wide_reference(family, dtype):
    return run_stock_wide(family, dtype, torch.float64)


@cache
def wide_baseline(family, dtype, autocast):
    """With stock's own rounding in `dtype`."""
    return run_stock_wide(family, dtype, dtype, autocast)
