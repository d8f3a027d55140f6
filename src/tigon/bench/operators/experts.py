"""SwiGLU experts with their gather and combine, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from tigon import ops
from tigon.bench import liger
from tigon.bench.operators.problem import (
    BF16_BYTES,
    Call,
    Implementation,
    Problem,
    forward_and_backward,
    normal,
)
from tigon.bench.results import OURS

# (x, expert_ids, routing_weights, gate_up, down) -> y
Experts = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def problems(device: torch.device) -> Iterator[Problem]:
    for tokens in (8192, 32768):
        for skewed in (False, True):
            yield problem(
                tokens, experts=128, top_k=8, width=2048, expert_width=768, device=device, skewed=skewed
            )


def other_shapes(device: torch.device) -> Iterator[Problem]:
    for tokens in (1, 512, 131072):
        yield problem(tokens, experts=128, top_k=8, width=2048, expert_width=768, device=device)
    yield problem(16384, experts=8, top_k=2, width=4096, expert_width=1536, device=device, skewed=True)
    yield problem(16384, experts=128, top_k=8, width=4096, expert_width=1536, device=device)
    yield problem(16384, experts=512, top_k=10, width=2048, expert_width=512, device=device)


def draw_scores(tokens: int, experts: int, skewed: bool, device: torch.device) -> torch.Tensor:
    """Returns random router scores.

    If `skewed`, an expert's probability falls as 1 / its rank. The first is then chosen by more than half of
    the tokens, and the last eighth by none.
    """
    if not skewed:
        return torch.randn(tokens, experts, device=device)
    ranks = torch.randperm(experts, device=device) + 1
    scores = -(torch.empty(tokens, experts, device=device).exponential_() * ranks).log()
    return scores.masked_fill(ranks > experts - experts // 8, -torch.inf)


def problem(
    tokens: int,
    experts: int,
    top_k: int,
    width: int,
    expert_width: int,
    device: torch.device,
    skewed: bool = False,
) -> Problem:
    def weights() -> tuple[torch.Tensor, torch.Tensor]:
        gate_up = normal(experts, 2 * expert_width, width, device=device, std=0.02)
        return gate_up, normal(experts, width, expert_width, device=device, std=0.02)

    def set_up(function: Experts, id_dtype: torch.dtype, weight_dtype: torch.dtype) -> Call:
        """Each implementation gets the routing in the types that its own router gives."""
        scores, ids = draw_scores(tokens, experts, skewed, device).topk(top_k)
        ids = ids.to(id_dtype)
        return forward_and_backward(
            lambda x, routing, gate_up, down: function(x, ids, routing, gate_up, down),
            (normal(tokens, width, device=device), scores.softmax(dim=-1).to(weight_dtype), *weights()),
            normal(tokens, width, device=device),
        )

    def floor() -> Call:
        rows = max(1, tokens * top_k // experts)
        x, dy = (normal(experts, rows, width, device=device) for _ in range(2))
        return partial(_bare_gemms, x, normal(experts, rows, expert_width, device=device), dy, *weights())

    return Problem(
        "experts",
        f"{tokens:,} tokens, top {top_k} of {experts}, {width:,} x {expert_width:,}"
        + (", skewed" if skewed else ""),
        [
            Implementation(OURS, partial(set_up, ops.experts, torch.int32, torch.float32)),
            Implementation("six bare GEMMs", floor),
            Implementation(
                "transformers", lambda: set_up(_stock_experts(experts), torch.int64, torch.bfloat16)
            ),
            Implementation("liger", lambda: set_up(_liger_experts(), torch.int32, torch.bfloat16), peer=True),
        ],
        input_bytes=(tokens + 3 * experts * expert_width) * width * BF16_BYTES,
        flops=3 * 2 * tokens * top_k * 3 * width * expert_width,
    )


def _stock_experts(experts: int) -> Experts:
    from transformers.models.qwen3_vl_moe import configuration_qwen3_vl_moe, modeling_qwen3_vl_moe

    config: Any = configuration_qwen3_vl_moe.Qwen3VLMoeTextConfig(num_experts=experts)
    config._experts_implementation = "grouped_mm"
    with torch.device("meta"):
        module = modeling_qwen3_vl_moe.Qwen3VLMoeTextExperts(config)
    return lambda x, ids, routing, gate_up, down: torch.func.functional_call(
        module, {"gate_up_proj": gate_up, "down_proj": down}, (x, ids, routing)
    )


def _liger_experts() -> Experts:
    fused = liger.load("ops.fused_moe").LigerFusedMoEFunction
    return lambda x, ids, routing, gate_up, down: fused.apply(x, gate_up, down, ids, routing)


def _bare_gemms(
    x: torch.Tensor, activation: torch.Tensor, dy: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """Runs the six GEMMs on balanced, gathered tokens. The first's output stands in for its gradient."""
    gated = x @ gate_up.mT
    return activation @ down.mT, dy @ down, dy.mT @ activation, gated @ gate_up, gated.mT @ x
