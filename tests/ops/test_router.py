import pytest
import torch

from support.devices import ONE_GPU_PATH
from tigon import ops
from tigon.reference import plain
from tigon.reference.cases.experts import route_case
from tigon.reference.checks.indices import check_dispatch_layout, check_expert_sort
from tigon.reference.inputs import normal

from .compare import BF16, EVERY_DTYPE, FP32, assert_matches_plain, assert_within_bounds

pytestmark = ONE_GPU_PATH

NORMALIZED = pytest.mark.parametrize("normalize", [True, False], ids=["normalized", "raw"])


@EVERY_DTYPE
@NORMALIZED
# One warp routes each token, so the numbers of experts and top_k lie on both sides of 32.
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [(0, 8, 2), (1, 128, 8), (127, 4, 4), (129, 37, 3), (65, 200, 8), (33, 512, 40), (2500, 128, 8)],
)
def test_routing_and_load_match_plain(device, dtype, normalize, tokens, experts, top_k):
    assert_matches_plain(route_case(device, dtype, tokens, experts, top_k, normalize=normalize))


@EVERY_DTYPE
@NORMALIZED
def test_routing_without_the_load_matches_plain(device, dtype, normalize):
    assert_matches_plain(route_case(device, dtype, 129, 128, 8, normalize=normalize, needs_load=False))


@NORMALIZED
@pytest.mark.parametrize("valid", [0, 1, 20, 33])
def test_padding_rows_choose_no_expert_and_add_no_load(device, normalize, valid):
    results = assert_matches_plain(route_case(device, FP32, 33, 16, 2, normalize=normalize, valid=valid))
    assert results["load"][0].sum() == 2 * valid
    assert (results["experts"][valid:] == -1).all()
    assert not results["grad_logits"][valid:].any()


def test_weights_from_bf16_logits_have_fp32_accuracy(device):
    logits = normal(device, BF16, 129, 128, scale=2.0)
    _, weights, _ = plain.route(logits.double(), 8, True, 129)
    torch.testing.assert_close(
        ops.route(logits, 8, normalize=True).weights, weights.float(), rtol=1e-5, atol=0
    )


def test_ties_go_to_the_lowest_expert(device):
    logits = torch.zeros(2, 70, device=device)
    logits[1, [69, 33, 1]] = 1.0
    assert ops.route(logits, 4, normalize=True).experts.tolist() == [[0, 1, 2, 3], [1, 33, 69, 0]]


def test_nan_logits_give_valid_experts_and_nan_weights(device):
    routing = ops.route(torch.full((1, 40), torch.nan, device=device), 3, normalize=True)
    assert routing.experts.tolist() == [[0, 1, 2]]
    assert routing.weights.isnan().all()


# A block sorts 1,024 pairs at a time, and takes several such rounds once there are 128 blocks.
@pytest.mark.parametrize(
    ("tokens", "total", "top_k", "first", "count"),
    [
        (0, 4, 2, 0, 4),
        (1, 4, 1, 0, 4),
        (171, 8, 3, 2, 5),
        (2100, 128, 8, 0, 128),
        (300, 1024, 2, 0, 1024),
        (17000, 40, 8, 3, 37),
    ],
)
def test_pairs_are_sorted_stably_into_aligned_groups(device, tokens, total, top_k, first, count):
    assert_within_bounds(check_expert_sort(device, tokens, total, top_k, first, count))


def test_tokens_get_send_slots_in_the_fixed_and_remainder_chunks(device):
    assert_within_bounds(check_dispatch_layout(device))
