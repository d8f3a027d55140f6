"""The operators of Qwen3.5's attention layers and shared expert."""

import pytest
import torch

from tigon import ops
from tigon.reference.cases.attention import gated_attention_case
from tigon.reference.cases.dense import norm_from_one_case, scaled_activation_case

from ..compare import EVERY_DTYPE, assert_matches_plain


@EVERY_DTYPE
@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "head_dim", "rotary_dim"),
    [
        ([1], 1, 1, 8, 2),
        ([5, 0, 30], 4, 2, 16, 4),
        ([40, 3], 3, 1, 72, 36),
        ([33], 2, 2, 64, 64),
        ([129, 1, 64], 8, 1, 256, 64),
    ],
)
def test_gated_attention_matches_plain(device, dtype, lengths, heads, kv_heads, head_dim, rotary_dim):
    assert_matches_plain(gated_attention_case(device, dtype, lengths, heads, kv_heads, head_dim, rotary_dim))


@EVERY_DTYPE
@pytest.mark.parametrize("width", [7, 72, 2048])
def test_a_zero_centered_norm_matches_plain(device, dtype, width):
    assert_matches_plain(norm_from_one_case(device, dtype, 33, width))


@EVERY_DTYPE
@pytest.mark.parametrize("width", [7, 512])
def test_a_scaled_activation_matches_plain(device, dtype, width):
    assert_matches_plain(scaled_activation_case(device, dtype, 33, width))


@pytest.mark.parametrize(
    ("width", "rotary_dim", "message"), [(100, 4, "qkv is 100 wide"), (96, 32, "no wider than a head")]
)
def test_errors_name_the_bad_shape(width, rotary_dim, message):
    rotation = ops.Rotation(torch.ones(3, rotary_dim), torch.ones(16), torch.ones(16))
    boundaries = ops.Boundaries.from_lengths([3])
    with pytest.raises((RuntimeError, ValueError), match=message):
        ops.gated_attention(
            torch.ones(3, width), boundaries, heads=2, kv_heads=1, rotation=rotation, scale=1.0
        )
