"""Test cases for the decoding operators, none of which has a gradient."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from tigon import ops
from tigon.ops.decoding import KvCache, Sampling, StateField, attention_step, experts_step, sample
from tigon.ops.execution import executing
from tigon.ops.experts import Choices
from tigon.ops.library import kernels
from tigon.reference import plain
from tigon.reference.cases.attention import rope_settings
from tigon.reference.cases.experts import experts_case
from tigon.reference.compare import FP32_BOUND, Case, MeasuredError, Tensors, count_wrong
from tigon.reference.inputs import EPS, adapter_of, normal

# The numbers of a row's cached prompt tokens and generated tokens, or None if the row is inactive.
CacheLengths = tuple[int, int] | None


def attention_step_case(
    device: torch.device,
    dtype: torch.dtype,
    cache_lengths: Sequence[CacheLengths],
    heads: int,
    kv_heads: int,
    head_dim: int,
    *,
    is_gated: bool = False,
    group_size: int = 1,
) -> Case:
    """All prompts start at the cache's second row, and so share their keys.

    With a `group_size`, the hints make a GPU attend to the prompts apart from the generated tokens.
    """
    rows, rotary_dim = len(cache_lengths), head_dim // 2 if is_gated else head_dim
    prompts, generated = zip(*(lengths or (0, 0) for lengths in cache_lengths), strict=True)
    *starts, total = accumulate((length + 1 for length in generated), initial=1 + max(prompts))
    active = [index for index, lengths in enumerate(cache_lengths) if lengths]
    state = torch.zeros(len(StateField), rows, dtype=torch.int32)
    state[: StateField.ACTIVE] = torch.tensor([[1] * rows, prompts, starts, generated])
    state[StateField.ACTIVE, active] = 1
    settings, newest = (
        rope_settings(device, "text", rows, rotary_dim),
        [starts[row] + generated[row] for row in active],
    )
    norms = normal(device, dtype, 2, head_dim, scale=0.3, mean=0.0 if is_gated else 1.0)

    def ours(q: Tensor, gate: Tensor, k: Tensor, v: Tensor, cache: Tensor) -> Tensors:
        qkv = torch.cat(
            [(torch.cat([q, gate], 2) if is_gated else q).flatten(1), k.flatten(1), v.flatten(1)], 1
        )
        longest = max(prompts) if group_size == 1 else 2**16
        limits = longest + max(generated) + 1, longest, group_size
        kv_cache = KvCache(state.to(device), cache.detach().flatten(1).clone(), *limits)
        kv_cache.cache[[0, *newest]] = torch.nan
        rotation = ops.Rotation(ops.rotary_table(*settings), norms[0], norms[1], EPS)
        with torch.no_grad():
            out = attention_step(
                qkv,
                kv_cache,
                heads=heads,
                kv_heads=kv_heads,
                rotation=rotation,
                scale=head_dim**-0.5,
                is_gated=is_gated,
            )
        return {"out": out, "cache": kv_cache.cache[1:], "newest": kv_cache.cache[newest]}

    @torch.no_grad()
    def reference(q: Tensor, gate: Tensor, k: Tensor, v: Tensor, cache: Tensor) -> Tensors:
        norm = plain.rms_norm_from_one if is_gated else plain.rms_norm
        q, k = (norm(x, weight.to(x.dtype), EPS) for x, weight in zip((q, k), norms, strict=True))
        angle, cache, out = plain.angles(*settings), cache.clone(), torch.zeros_like(q)
        q, k = (torch.cat([plain.rotate(x[..., :rotary_dim], angle), x[..., rotary_dim:]], 2) for x in (q, k))
        for row, cache_row in zip(active, newest, strict=True):
            cache[cache_row] = torch.stack([k[row], v[row]])
            seen = torch.cat([cache[1 : 1 + prompts[row]], cache[starts[row] : cache_row + 1]])
            keys, values = plain.upcast(seen).repeat_interleave(heads // kv_heads, 2).permute(1, 2, 0, 3)
            scores = (keys @ plain.upcast(q[row, :, :, None])).to(q.dtype) * head_dim**-0.5
            out[row] = (plain.upcast(plain.upcast(scores).softmax(1).to(q.dtype)) * values).sum(1)
        cache = cache.flatten(1)
        return {
            "out": (out * gate.sigmoid() if is_gated else out).flatten(1),
            "cache": cache[1:],
            "newest": cache[newest],
        }

    counts = {"q": heads, "gate": heads, "k": kv_heads, "v": kv_heads}
    inputs = {name: normal(device, dtype, rows, count, head_dim) for name, count in counts.items()}
    return Case(ours, reference, inputs | {"cache": normal(device, dtype, total, 2, kv_heads, head_dim)})


def while_decoding(case: Case, bits: int | None = None) -> Case:
    """Runs a case of projections as a decode step does. With `bits`, their weights are quantised."""
    names = [name for name in case.parameters if bits and re.fullmatch(r"weight\d+|down", name)]
    packed = {name: kernels.quantize(case.inputs[name], bits) for name in names}
    rounded = {name: kernels.dequantize(each, case.inputs[name].dtype) for name, each in packed.items()}

    @torch.no_grad()
    def ours(**inputs: Tensor) -> Tensors:
        with executing("decoding"):
            return {"y": case.ours(**inputs | packed)["y"]}

    @torch.no_grad()
    def reference(**inputs: Tensor) -> Tensors:
        return {"y": case.plain(**inputs)["y"]}

    return Case(ours, reference, case.inputs | rounded)


def experts_step_case(
    device: torch.device,
    dtype: torch.dtype,
    chosen: Tensor,
    experts: int,
    width: int,
    inner: int,
    **options: Any,
) -> Case:
    """Builds a case for `experts_step`, with the options of `experts_case`."""
    options.setdefault("adds", True)
    case = experts_case(device, dtype, chosen, experts, width, inner, **options)

    @torch.no_grad()
    def ours(
        x: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        residual: Tensor | None = None,
        **factors: Tensor,
    ) -> Tensors:
        adapters, all_experts = (
            (adapter_of(factors, 0), adapter_of(factors, 1)),
            max(experts, int(chosen.max()) + 1),
        )
        choices = Choices(chosen.to(device), weights, options.get("first_expert", 0))
        return {"y": experts_step(gate_up, down, adapters, all_experts, x, choices, residual)}

    return Case(ours, torch.no_grad()(case.plain), case.inputs)


def sample_tokens(logits: Tensor, sampling: Sampling, seed: int = 0, count: int = 1) -> tuple[Tensor, Tensor]:
    """Samples `count` tokens from each row, with their log-probabilities. Row r has the seed (r, `seed`)."""
    state = torch.zeros(len(StateField), len(logits), dtype=torch.int32)
    state[StateField.ACTIVE], state[StateField.SEED_LOW], state[StateField.SEED_HIGH] = (
        1,
        torch.arange(len(logits)),
        seed,
    )
    state = state.to(logits.device)
    tokens, log_probs = (
        state.new_empty(len(logits), count),
        logits.new_empty(len(logits), count, dtype=torch.float32),
    )
    for _ in range(count):
        sample(logits, state, sampling, state.new_empty(0), tokens, log_probs)
    return tokens, log_probs


def check_sampler(device: torch.device, dtype: torch.dtype) -> list[MeasuredError]:
    rows, sampling = 2000, Sampling(0.7, top_k=5)
    logits = normal(device, dtype, 1, 1032).expand(rows, -1).contiguous()
    scores = logits[0].double() / sampling.temperature
    tokens, log_probs = (each[:, 0] for each in sample_tokens(logits, sampling))
    probs = scores.masked_fill(scores < scores.topk(sampling.top_k).values[-1], -torch.inf).softmax(0)
    frequencies = (tokens[:, None] == torch.arange(len(scores), device=device)).double().mean(0)
    deviations = (frequencies - probs).abs() / (probs * (1 - probs) / rows).sqrt().clamp_min(1e-9)
    error = (log_probs - scores.log_softmax(0)[tokens.clamp(0, len(scores) - 1)]).abs().max()
    return [
        count_wrong("greedy", sample_tokens(logits[:3], Sampling(0.0))[0][:, 0], logits[:3].argmax(1)),
        MeasuredError("tokens", "largest frequency error in standard deviations", float(deviations.max()), 5),
        MeasuredError("log_probs", "largest error", float(error), FP32_BOUND),
    ]
