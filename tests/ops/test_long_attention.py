"""Attention across many tiles, where the Hopper kernels pipeline, split and schedule their work."""

from functools import partial

import pytest
import torch

from support.devices import TUNED
from tigon.reference.cases.attention import attention_case, flash_attention, long_attention_case
from tigon.reference.compare import differentiate, leaves
from tigon.reference.poison import poisoned_memory

from .compare import BF16, assert_accurate, assert_matches_plain

pytestmark = pytest.mark.parametrize("device", [TUNED], indirect=True)

PACKINGS = {
    "tile_edges": [1, 127, 128, 129, 63, 64, 65, 191, 192, 193, 0, 256],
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
        first, *others = (differentiate(case.ours, leaves(case)) for _ in range(4))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_a_sequence_of_128k_tokens_matches_torch(device):
    case = attention_case(device, BF16, [131_072], 2, 1, 128)
    stock = partial(flash_attention, lengths=[131_072], causal=True)
    ours, theirs = (differentiate(function, leaves(case)) for function in (case.ours, stock))
    for name, expected in theirs.items():
        # Both results are bf16, and each has three roundings of 2^-9.
        assert (ours[name].float() - expected.float()).norm() < 2**-7 * expected.float().norm(), name
