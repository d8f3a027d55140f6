"""The operators of a decoding step."""

import pytest
import torch

from tigon import TigonError, ops
from tigon.ops.decoding import KvCache, Sampling, StateField, attention_step, sample
from tigon.reference.cases.decoding import (
    attention_step_case,
    check_sampler,
    experts_step_case,
    sample_tokens,
)
from tigon.reference.cases.experts import choices_of_sizes, random_choices
from tigon.reference.inputs import normal

from ..compare import BF16, EVERY_DTYPE, FP32, assert_matches_plain, assert_within_bounds

# These lengths lie around the edges of a warp's key tile and a thread block's.
CACHE_LENGTHS = [(0, 0), (1, 0), None, (15, 0), (7, 9), (63, 0), (20, 44), (130, 71), None, (0, 33)]


@EVERY_DTYPE
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(4, 2, 16), (9, 3, 64), (8, 1, 128), (24, 2, 128), (2, 2, 72)]
)
def test_attention_reads_a_shared_prompt_and_the_rows_generated_keys(
    device, dtype, heads, kv_heads, head_dim
):
    assert_matches_plain(attention_step_case(device, dtype, CACHE_LENGTHS, heads, kv_heads, head_dim))


@EVERY_DTYPE
@pytest.mark.parametrize("head_dim", [32, 256])
def test_gated_attention(device, dtype, head_dim):
    assert_matches_plain(attention_step_case(device, dtype, CACHE_LENGTHS, 4, 2, head_dim, is_gated=True))


@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_split_kv_on_a_few_long_rows(device, head_dim):
    assert_matches_plain(attention_step_case(device, BF16, [(1500, 777), None, (3, 2)], 4, 1, head_dim))


@pytest.mark.parametrize("group_size", [2, 5, 64])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim"), [(9, 3, 64), (8, 2, 128), (24, 2, 128), (2, 1, 256)]
)
def test_groups_attend_to_their_prompts_together_whether_or_not_they_have_the_same(
    device, group_size, heads, kv_heads, head_dim
):
    lengths = [(700, 3), (700, 0), None, (700, 40), (700, 17), *CACHE_LENGTHS, (129, 5), (129, 300)]
    assert_matches_plain(
        attention_step_case(device, BF16, lengths, heads, kv_heads, head_dim, group_size=group_size)
    )


@pytest.mark.parametrize("rows", [70, 110, 300])
def test_blocks_with_fewer_warps_for_many_rows(gpu_device, rows):
    assert_matches_plain(attention_step_case(gpu_device, BF16, CACHE_LENGTHS * (rows // 10), 16, 8, 128))


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("cache_range", [(0, 9, 0, 0), (0, 1, 4, 4), (-1, 1, 4, 0), (0, 1, 2**31 - 1, 1)])
def test_a_range_outside_the_cache_gives_nan_and_writes_nothing(device, dtype, cache_range):
    state = torch.tensor([*cache_range, 1, 0, 0, 0, 0], dtype=torch.int32, device=device)[:, None]
    cache, rotation = (
        torch.zeros(8, 128, dtype=dtype, device=device),
        ops.Rotation(normal(device, FP32, 1, 64)),
    )
    qkv = normal(device, dtype, 1, 3 * 64)
    assert (
        attention_step(qkv, KvCache(state, cache, 9), heads=1, kv_heads=1, rotation=rotation, scale=1)
        .isnan()
        .all()
    )
    assert not cache.any()


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("sizes", [[1], [8, 0, 9, 16, 17, 0, 0, 0], [70, 1, 0, 33, 0, 0, 0, 0]], ids=str)
def test_experts_with_few_tokens_each(device, dtype, sizes):
    assert_matches_plain(experts_step_case(device, dtype, choices_of_sizes(sizes), len(sizes), 256, 384))


@pytest.mark.parametrize(
    ("tokens", "width", "options"),
    [
        (80, 128, {}),
        (37, 128, {"first_expert": 16, "adds": False}),
        (600, 128, {}),
        (9, 72, {}),
        (9, 128, {"ranks": (8, 4)}),
    ],
    ids=["few tokens", "some experts", "many tokens", "odd width", "adapted"],
)
def test_experts_with_several_choices_and_inactive_rows(device, tokens, width, options):
    chosen = random_choices(tokens, 48, 8, skew=2.0)
    chosen[3] = -1
    count = 16 if "first_expert" in options else 48
    assert_matches_plain(experts_step_case(device, BF16, chosen, count, width, 128, **options))


@EVERY_DTYPE
def test_sampling_follows_the_distribution(device, dtype):
    assert_within_bounds(check_sampler(device, dtype))


@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize(
    ("sampling", "kept"),
    [
        (Sampling(), 7),
        (Sampling(top_k=2), 2),
        (Sampling(top_p=0.8), 3),
        (Sampling(top_k=3, top_p=0.8), 2),
        (Sampling(top_p=1e-9), 1),
    ],
)
def test_each_step_samples_independently_from_what_top_k_and_top_p_keep(device, dtype, sampling, kept):
    probs = torch.tensor([0.03, 0.5, 0.02, 0.25, 0.1, 0.06, 0.04])
    logits = probs.log().to(device, dtype).repeat(200, 1)
    tokens, log_probs = (each.cpu() for each in sample_tokens(logits, sampling, count=100))
    every = logits[0].cpu().float().softmax(0)
    expected = every * (every >= every.topk(kept).values[-1])
    frequencies = tokens.flatten().bincount(minlength=7) / tokens.numel()
    assert frequencies.count_nonzero() == kept
    torch.testing.assert_close(frequencies, expected / expected.sum(), atol=0.015, rtol=0)
    torch.testing.assert_close(log_probs, every.log()[tokens.long()])
    for one, other in ((tokens[1:], tokens[:-1]), (tokens[:, 1:], tokens[:, :-1])):
        assert (one == other).float().mean() == pytest.approx(float(frequencies.square().sum()), abs=0.02)


@pytest.mark.slow
def test_a_long_tail_gets_its_probability_mass(device):
    logits = torch.full((64, 150_000), -14.0, device=device)
    logits[:, 77] = 0
    tokens = sample_tokens(logits, Sampling(), count=30)[0]
    assert (tokens != 77).float().mean().item() == pytest.approx(
        1 - logits[0].softmax(0)[77].item(), abs=0.03
    )


def test_a_seed_gives_the_same_tokens_on_any_device_and_in_any_batch(device):
    logits = normal(torch.device("cpu"), FP32, 9, 5003)
    expected = sample_tokens(logits, Sampling(), seed=5, count=8)[0]
    assert torch.equal(
        sample_tokens(logits[:4].to(device), Sampling(), seed=5, count=8)[0].cpu(), expected[:4]
    )
    assert not torch.equal(sample_tokens(logits, Sampling(), seed=6, count=8)[0], expected)


def test_a_row_ends_at_a_stop_or_at_its_limit_and_an_inactive_one_is_left_alone(device):
    logits = torch.eye(4, 16, device=device)
    state = torch.zeros(len(StateField), 4, dtype=torch.int32, device=device)
    state[StateField.ACTIVE, :3], state[StateField.GENERATED, 2], state[StateField.POSITION] = 1, 2, 10
    tokens, log_probs = (
        torch.full((4, 3), -7, dtype=torch.int32, device=device),
        torch.zeros(4, 3, device=device),
    )
    sample(
        logits,
        state,
        Sampling(0.0),
        torch.tensor([9, 1], dtype=torch.int32, device=device),
        tokens,
        log_probs,
    )
    assert tokens.tolist() == [[0, -7, -7], [1, -7, -7], [-7, -7, 2], [-7, -7, -7]]
    assert state[StateField.GENERATED : StateField.SEED_LOW].tolist() == [
        [1, 1, 3, 0],
        [1, 0, 0, 0],
        [0, -1, -1, 0],
        [11, 11, 11, 10],
    ]


@pytest.mark.parametrize("sampling", [Sampling(0.0), Sampling(), Sampling(top_k=3, top_p=0.5)])
def test_nan_logits_give_a_valid_token_and_a_nan_log_probability(device, sampling):
    logits = normal(device, FP32, 3, 40)
    logits[0], logits[1, 5], logits[2, 1:] = torch.nan, torch.nan, -torch.inf
    tokens, log_probs = sample_tokens(logits, sampling)
    assert ((tokens >= 0) & (tokens < 40)).all() and log_probs[:2].isnan().all()
    assert (tokens[2].item(), log_probs[2].item()) == (0, 0)


@pytest.mark.parametrize(
    "sampling", [Sampling(-1.0), Sampling(float("nan")), Sampling(top_p=0.0), Sampling(top_k=-1)]
)
def test_invalid_sampling_parameters_are_refused(sampling):
    with pytest.raises(TigonError, match=r"temperature|top_p"):
        sample_tokens(torch.zeros(1, 8), sampling)


@pytest.mark.parametrize("normalize", [True, False])
def test_replayed_routing_keeps_its_experts_and_differentiates_their_weights(device, normalize):
    logits = normal(device, FP32, 6, 40, scale=2.0)
    replayed = random_choices(6, 40, 3).to(device)
    logits[4, replayed[4].long()] -= 200
    replayed[1], replayed[2, 1] = -1, 40
    valid = torch.tensor([1, 1, 1, 0, 1, 1], dtype=torch.int32, device=device)
    ours, exact = logits.clone().requires_grad_(), logits.double().requires_grad_()
    chosen, weights, load = ops.route(
        ours, 3, normalize=normalize, valid=valid, needs_load=True, replayed=replayed
    )

    expected = replayed.long()
    expected[1:3] = logits[1:3].topk(3).indices
    assert torch.equal(chosen, expected.where(valid[:, None] > 0, -1))
    plain = exact.gather(1, expected).softmax(1) if normalize else exact.softmax(1).gather(1, expected)
    plain, gradient = plain * valid[:, None], normal(device, FP32, 6, 3)
    torch.autograd.backward([weights, plain], [gradient, gradient.double()])
    torch.testing.assert_close([weights, ours.grad], [plain.float(), exact.grad.float()])
    assert load[0].tolist() == chosen[chosen >= 0].cpu().bincount(minlength=40).tolist()
