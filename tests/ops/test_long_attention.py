"""Attention across many tiles, where the Hopper kernels pipeline, balance and share out their work."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from support.devices import TUNED

from .cases import attention_case
from .compare import BF16, assert_accurate, assert_matches_plain, differentiate, leaves
from .poison import poisoned_memory

pytestmark = pytest.mark.parametrize("device", [TUNED], indirect=True)

PACKINGS = {
    "tile_edges": [1, 127, 128, 129, 63, 64, 65, 191, 192, 193, 0, 256],
    # One sample cannot fill the GPU with whole groups of heads, so they are split.
    "one": [1500],
    "uneven": [700, 3, 1100, 260, 90] * 3,
}
EVERY_SIZE = pytest.mark.parametrize("size", [64, 72, 128, 256])
EVERY_MASK = pytest.mark.parametrize("causal", [True, False], ids=["causal", "full"])


def by_torch(q, k, v, lengths, causal):
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=True)
    samples = zip(
        *(t.transpose(0, 1)[None].split([n for n in lengths if n], 2) for t in (q, k, v)), strict=True
    )
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return {"out": torch.cat([attend(*sample)[0] for sample in samples], 1).transpose(0, 1).flatten(1)}


@EVERY_SIZE
@EVERY_MASK
@pytest.mark.parametrize("packing", PACKINGS)
def test_both_backward_passes_match_plain(device, size, causal, packing):
    case = attention_case(device, BF16, PACKINGS[packing], 8, 2, size, causal=causal)
    unfused = case.plain

    # In bf16 the yardstick is the kernel that stock transformers runs. Like ours, it takes a row's sum of
    # out x grad_out from the rounded output, which shows in rows of two or three keys.
    def plain(q, k, v):
        return by_torch(q, k, v, PACKINGS[packing], causal) if q.dtype == BF16 else unfused(q, k, v)

    case = replace(case, plain=plain)
    assert_matches_plain(case)  # It asks for deterministic algorithms.
    exact = differentiate(case.plain, leaves(case, dtype=torch.float64))
    ours, stock = (differentiate(function, leaves(case)) for function in (case.ours, case.plain))
    assert_accurate(ours, stock, exact, BF16)


@EVERY_SIZE
@EVERY_MASK
def test_the_deterministic_backward_repeats_every_bit(device, size, causal):
    case = attention_case(device, BF16, [3000, 900, 2100], 8, 2, size, causal=causal)
    with poisoned_memory():
        first, *others = (differentiate(case.ours, leaves(case)) for _ in range(4))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


def test_a_sample_of_128k_tokens_matches_torch(device):
    case = attention_case(device, BF16, [131_072], 2, 1, 128)
    stock = partial(by_torch, lengths=[131_072], causal=True)
    ours, theirs = (differentiate(function, leaves(case)) for function in (case.ours, stock))
    for name, expected in theirs.items():
        # Two bf16 results, each with three roundings of 2^-9.
        assert (ours[name].float() - expected.float()).norm() < 2**-7 * expected.float().norm(), name
