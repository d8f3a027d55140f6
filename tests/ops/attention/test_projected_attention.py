"""Attention between its two projections, whose epilogues run its first pass in each direction on Hopper."""

import pytest
import torch

from tigon import ops
from tigon.ops.attention import attention_block
from tigon.ops.layer import Recompute, SavePolicy
from tigon.ops.linear import linear_block
from tigon.ops.norm import norm_linear_block
from tigon.reference import plain
from tigon.reference.cases.attention import rope_settings
from tigon.reference.compare import Case, differentiate, leaves
from tigon.reference.inputs import EPS, normal
from tigon.reference.poison import poisoned_memory

from ..compare import BF16, FP32, assert_matches_plain

# These rows fill the GPU's SMs, as the fused GEMM demands, and the last tile is ragged. The longest sample
# makes the backward pass split each KV head's queries among thread blocks.
LENGTHS = [2900, 1, 0, 1181]
KINDS = {
    "qwen3": {"heads": 8, "kv_heads": 4, "head_dim": 128, "norms": True},
    "llama": {"heads": 16, "kv_heads": 8, "head_dim": 64},
    "llama_128": {"heads": 8, "kv_heads": 4, "head_dim": 128, "width": 128},
    "norm_64": {"heads": 16, "kv_heads": 8, "head_dim": 64, "norms": True, "width": 128},
}
POLICIES = {
    "none": SavePolicy(),
    "states": SavePolicy(states=True, inputs=True),
    "products": SavePolicy(Recompute.PRODUCTS),
    "layer": SavePolicy(Recompute.LAYER),
}


def _case(device, dtype, lengths, saves, *, heads, kv_heads, head_dim, norms=False, width=1024):
    boundaries = ops.Boundaries.from_lengths(lengths).to(device)
    settings = rope_settings(device, "text", sum(lengths), head_dim)
    counts, scale = [heads, kv_heads, kv_heads], head_dim**-0.5

    def ours(x, norm, qkv, bias, out, q_norm=None, k_norm=None):
        rotation = ops.Rotation(ops.rotary_table(*settings), q_norm, k_norm, EPS)
        layer = ops.Layer(
            norm_linear_block(ops.Norm(norm, EPS), [ops.Segment(qkv, bias)]),
            attention_block(heads, kv_heads, rotation, scale, causal=True),
            linear_block([ops.Segment(out)]),
        )
        return {"y": layer(x, boundaries.with_table(rotation.table), saves).y}

    def reference(x, norm, qkv, bias, out, q_norm=None, k_norm=None):
        projected = plain.linear(plain.rms_norm(x, norm, EPS), [ops.Segment(qkv, bias)])
        q, k, v = projected.unflatten(1, (-1, head_dim)).split(counts, 1)
        angle = plain.angles(*settings)
        q, k = plain.rotate(q, angle, q_norm, EPS), plain.rotate(k, angle, k_norm, EPS)
        mixed = plain.attention(q, k, v, lengths, True, scale)
        return {"y": plain.linear(mixed, [ops.Segment(out)], residual=x)}

    parameters = {
        "norm": normal(device, dtype, width, scale=0.3, mean=1.0),
        "qkv": normal(device, dtype, sum(counts) * head_dim, width, scale=width**-0.5),
        "bias": normal(device, dtype, sum(counts) * head_dim, scale=0.3),
        "out": normal(device, dtype, width, heads * head_dim, scale=0.2),
    }
    if norms:
        # Some weights are zero, so the rotated heads do not determine the norm's input.
        is_kept = torch.arange(head_dim, device=device) % 7 > 0
        for name in ("q_norm", "k_norm"):
            parameters[name] = normal(device, dtype, head_dim, scale=0.3, mean=1.0) * is_kept
    return Case(
        ours, reference, {"x": normal(device, dtype, sum(lengths), width)} | parameters, tuple(parameters)
    )


@pytest.mark.parametrize("norms", [False, True], ids=["plain", "qk_norm"])
@pytest.mark.parametrize("policy", POLICIES)
def test_every_save_policy_matches_plain(device, norms, policy):
    shape = {"heads": 4, "kv_heads": 2, "head_dim": 16, "width": 32}
    assert_matches_plain(_case(device, FP32, [5, 0, 12], POLICIES[policy], norms=norms, **shape))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("deterministic", [False, True], ids=["split", "deterministic"])
def test_large_batches_match_plain(gpu_device, monkeypatch, kind, deterministic):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: deterministic)
    assert_matches_plain(_case(gpu_device, BF16, LENGTHS, POLICIES["none"], **KINDS[kind]))


@pytest.mark.parametrize("policy", ["states", "products", "layer"])
def test_large_batches_match_plain_whatever_is_saved(gpu_device, policy):
    case = _case(gpu_device, BF16, LENGTHS, POLICIES[policy], **KINDS["qwen3"])
    assert_matches_plain(case, frozen=("q_norm", "k_norm"))


@pytest.mark.parametrize("kind", ["qwen3", "norm_64"])
def test_no_save_policy_changes_a_bit(gpu_device, kind):
    """The backward pass takes q and k from the GEMM's epilogue, or else from the kernel."""
    results = []
    for saves in POLICIES.values():
        torch.manual_seed(0)
        case = _case(gpu_device, BF16, LENGTHS, saves, **KINDS[kind])
        with poisoned_memory():
            results.append(differentiate(case.ours, leaves(case)))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0], rtol=0, atol=0)
