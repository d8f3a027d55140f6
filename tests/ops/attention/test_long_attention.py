"""Attention across many tiles, where the kernels pipeline, split and schedule their work."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from support.devices import LIBRARY, PORTABLE, TUNED
from tigon import ops
from tigon.reference.cases.attention import attention_case, flash_attention, long_attention_case
from tigon.reference.compare import differentiate, leaves
from tigon.reference.inputs import normal
from tigon.reference.poison import poisoned_memory

from ..compare import BF16, assert_accurate, assert_matches_plain

pytestmark = pytest.mark.parametrize("device", [TUNED, PORTABLE, LIBRARY], indirect=True)

PACKINGS = {
    "tile_edges": [1, 127, 128, 129, 63, 64, 65, 191, 192, 193, 0, 256],
    "warp_edges": [15, 16, 17, 31, 32, 33, 95, 96, 97, 159, 160, 161],
    # One sequence cannot fill the GPU with whole GQA groups, so the backward pass splits them.
    "one": [1500],
    "uneven": [700, 3, 1100, 260, 90] * 3,
}
EVERY_HEAD_DIM = pytest.mark.parametrize("head_dim", [64, 72, 128, 256])
EVERY_MASK = pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])


@EVERY_HEAD_DIM
@EVERY_MASK
@pytest.mark.parametrize("packing", PACKINGS)
def test_both_backward_passes_match_plain(device, head_dim, causal, packing):
    case = long_attention_case(device, BF16, PACKINGS[packing], head_dim, causal=causal)
    assert_matches_plain(case)  # This runs with deterministic algorithms.
    exact = differentiate(case.plain, leaves(case, dtype=torch.float64))
    ours, stock = (differentiate(function, leaves(case)) for function in (case.ours, case.plain))
    assert_accurate(ours, stock, exact, BF16)


@EVERY_HEAD_DIM
@EVERY_MASK
def test_the_deterministic_backward_is_bitwise_reproducible(device, head_dim, causal):
    case = attention_case(device, BF16, [3000, 900, 2100], 8, 2, head_dim, causal=causal)
    with poisoned_memory():
        # PyTorch's kernel, which has heads of 256 on the portable path, is not deterministic if it may warn.
        torch.set_deterministic_debug_mode("error")
        first, *others = (differentiate(case.ours, leaves(case)) for _ in range(4))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


@EVERY_MASK
@pytest.mark.parametrize("group", [1, 2, 3, 6, 8])
def test_every_gqa_group_matches_plain(device, group, causal):
    """The group decides how many heads, and so how many queries of each, share a thread block."""
    assert_matches_plain(attention_case(device, BF16, [33, 257, 64, 129], 2 * group, 2, 128, causal=causal))


@EVERY_HEAD_DIM
@EVERY_MASK
@pytest.mark.parametrize("slope", [-0.1, 0.02, 0.1])
def test_scores_that_rise_or_fall_along_the_keys_match_plain(device, head_dim, causal, slope):
    """Rising scores make the softmax rescale. All are far below zero, the score of a key past the end."""
    case = long_attention_case(device, BF16, [300], head_dim, causal=causal)
    case.inputs["q"][..., 0] = head_dim**0.5
    case.inputs["k"][..., 0] = slope * torch.arange(300, device=device)[:, None] - 50
    assert_matches_plain(case)


@EVERY_MASK
def test_a_cuda_graph_replays_with_other_lengths(device, causal):
    qkv, grad = normal(device, BF16, 900, 12 * 128).requires_grad_(), normal(device, BF16, 900, 8 * 128)

    def attend(boundaries):
        out = ops.attention(qkv, boundaries, heads=8, kv_heads=2, causal=causal)
        return out.detach(), *torch.autograd.grad(out, qkv, grad)

    captured, other = (ops.Boundaries.from_lengths(n).to(device) for n in ([300, 300, 300], [1, 770, 129]))
    graph = torch.cuda.CUDAGraph()
    with poisoned_memory():
        expected = attend(other)
        with torch.cuda.graph(graph):
            results = attend(replace(captured, max_seqlen=other.max_seqlen))
    captured.cu_seqlens.copy_(other.cu_seqlens)
    graph.replay()
    torch.testing.assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("length", [6_500, 131_072])
def test_one_long_sequence_matches_torch(device, length):
    case = attention_case(device, BF16, [length], 4, 1, 128)
    stock = partial(flash_attention, lengths=[length], causal=True)
    ours, theirs = (differentiate(function, leaves(case)) for function in (case.ours, stock))
    for name, expected in theirs.items():
        # Both results are bf16, and each has three roundings of 2^-9.
        assert (ours[name].float() - expected.float()).norm() < 2**-7 * expected.float().norm(), name
