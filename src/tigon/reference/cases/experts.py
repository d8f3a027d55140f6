"""The router and the experts: random inputs, the call to Tigon and the plain call."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from tigon import ops
from tigon.ops.fp8.state import Fp8State
from tigon.reference import plain
from tigon.reference.compare import Case, Tensors
from tigon.reference.inputs import adapter_of, lora_factors, normal


def route_case(
    device: torch.device,
    dtype: torch.dtype,
    tokens: int,
    experts: int,
    top_k: int,
    *,
    normalize: bool = True,
    valid: int | None = None,
    needs_load: bool = True,
) -> Case:
    count = None if valid is None else torch.tensor(valid, dtype=torch.int32, device=device)
    names = ops.Routing._fields[: 3 if needs_load else 2]

    def ours(logits: Tensor) -> Tensors:
        routing = ops.route(logits, top_k, normalize=normalize, valid=count, needs_load=needs_load)
        return dict(zip(names, routing, strict=False))

    def reference(logits: Tensor) -> Tensors:
        routing = plain.route(logits, top_k, normalize, tokens if valid is None else valid)
        return dict(zip(names, routing, strict=False))

    return Case(ours, reference, {"logits": normal(device, dtype, tokens, experts, scale=2.0)})


def random_choices(tokens: int, experts: int, top_k: int, skew: float = 0.0) -> Tensor:
    """Draws each token's top-k experts. With a skew, the first experts get most of the tokens."""
    scores = torch.randn(tokens, experts) - skew * torch.arange(experts) / experts
    return scores.topk(top_k).indices.int()


def choices_of_sizes(sizes: Sequence[int]) -> Tensor:
    """Gives each token one expert, in shuffled order, such that expert e gets sizes[e] tokens."""
    chosen = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    return chosen[torch.randperm(len(chosen)), None].int()


def experts_case(
    device: torch.device,
    dtype: torch.dtype,
    chosen: Tensor,
    experts: int,
    width: int,
    inner: int,
    *,
    adds: bool = False,
    first_expert: int = 0,
    ranks: Sequence[int] = (0, 0),
    save: ops.SaveMode = ops.SaveMode.PRE_ACTIVATION,
    fp8: Fp8State | None = None,
) -> Case:
    chosen = chosen.to(device)

    def call(
        function: Callable[..., Tensor],
        x: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        residual: Tensor | None = None,
        **factors: Tensor,
    ) -> Tensors:
        options = {"first_expert": first_expert, "adapters": (adapter_of(factors, 0), adapter_of(factors, 1))}
        return {"y": function(x, chosen, weights, gate_up, down, residual=residual, fp8=fp8, **options)}

    inputs = {
        "x": normal(device, dtype, len(chosen), width),
        "weights": torch.rand(chosen.shape).to(device) + 0.1,
    }
    parameters = {
        "gate_up": normal(device, dtype, experts, 2 * inner, width, scale=width**-0.5),
        "down": normal(device, dtype, experts, width, inner, scale=inner**-0.5),
        **lora_factors(device, dtype, 0, width, 2 * inner, ranks[0], experts),
        **lora_factors(device, dtype, 1, inner, width, ranks[1], experts),
    }
    inputs |= parameters
    if adds:
        inputs["residual"] = normal(device, dtype, len(chosen), width)
    return Case(
        partial(call, partial(ops.experts, save=save)),
        partial(call, plain.experts),
        inputs,
        tuple(parameters),
        bool(fp8),
    )
