import pytest
import torch
import torch.nn.functional as F

from support.devices import TUNED
from tigon import TigonError, ops
from tigon.reference.cases.delta import (
    DECAYS,
    PARTS,
    WEIGHTS,
    delta_case,
    delta_step_case,
    project,
    weights_of,
)
from tigon.reference.cases.forests import sharing
from tigon.reference.compare import differentiate, leaves
from tigon.reference.poison import poisoned_memory

from ..compare import BF16, EVERY_DTYPE, FP32, assert_matches_plain

PACK = [1, 2, 63, 65, 7]
REAL_HEAD_DIMS = (128, 128)  # In bf16 on a GPU, these run on tensor cores.
BOTH_KERNELS = pytest.mark.parametrize(
    ("dtype", "head_dims"), [(FP32, (16, 8)), (BF16, REAL_HEAD_DIMS)], ids=["fp32", "bf16_128"]
)


@BOTH_KERNELS
@pytest.mark.parametrize("lengths", [[1], [63], [64], [65], [130], PACK, [0, 128, 0, 0, 3, 0]], ids=str)
def test_lengths_match_the_recurrence(device, dtype, head_dims, lengths):
    assert_matches_plain(delta_case(device, dtype, lengths, head_dims=head_dims))


@BOTH_KERNELS
@pytest.mark.parametrize("save_states", [False, True])
def test_sequences_fork_from_each_other(device, dtype, head_dims, save_states):
    # The second and the third continue the first at one boundary, and the fourth continues the third. The
    # fifth has no row of its own, and the last shares too little to fork.
    lengths, prefixes = [140, 150, 200, 195, 193, 130], [0, 130, 129, 193, 193, 128]
    case = delta_case(
        device, dtype, lengths, (1, 2), head_dims, decay="weak", save_states=save_states, prefixes=prefixes
    )
    assert_matches_plain(case)
    forks = sharing(lengths, prefixes).forest.forks
    assert forks.level_ends == (2, 4, 6) and forks.cu_seqlens.diff().tolist() == [140, 130, 86, 136, 67, 65]


@BOTH_KERNELS
@pytest.mark.parametrize("decay", DECAYS)
@pytest.mark.parametrize("beta_scale", [1.0, 20.0], ids=["mild_beta", "beta_near_0_and_1"])
def test_extreme_gates_match_the_recurrence(device, dtype, head_dims, decay, beta_scale):
    assert_matches_plain(
        delta_case(device, dtype, [130, 9], head_dims=head_dims, decay=decay, beta_scale=beta_scale)
    )


@EVERY_DTYPE
@pytest.mark.parametrize(
    ("heads", "head_dims", "taps"),
    [((2, 2), (8, 32), 4), ((1, 3), (33, 5), 2), ((1, 4), (256, 40), 3), ((3, 3), (8, 256), 1)],
    ids=str,
)
def test_shapes_match_the_recurrence(device, dtype, heads, head_dims, taps):
    assert_matches_plain(delta_case(device, dtype, [70, 5], heads, head_dims, taps=taps))


@pytest.mark.parametrize("heads", [(1, 1), (1, 3), (1, 4), (3, 6)], ids=str)
def test_real_heads_in_any_grouping_match_the_recurrence(device, heads):
    assert_matches_plain(delta_case(device, BF16, [70, 5], heads, REAL_HEAD_DIMS))


def test_a_long_pack_of_real_heads_matches_the_recurrence(gpu_device):
    assert_matches_plain(
        delta_case(gpu_device, BF16, [700, 1, 0, 64, 333], (2, 4), REAL_HEAD_DIMS, decay="weak")
    )


@pytest.mark.parametrize("lengths", [[0, 0], [5], [200, 0, 64, 33]], ids=str)
def test_saving_the_states_gives_the_same_bits(device, lengths):
    results = []
    for save_states in (False, True):
        torch.manual_seed(0)
        case = delta_case(device, BF16, lengths, head_dims=REAL_HEAD_DIMS, save_states=save_states)
        with poisoned_memory():
            results.append(differentiate(case.ours, leaves(case)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("device", [TUNED], indirect=True)
@pytest.mark.parametrize("save_states", [False, True])
def test_both_gpu_paths_give_the_same_bits(device, save_states, monkeypatch):
    """If the portable path fell back to the recurrent kernels, it would round differently."""
    case = delta_case(
        device, BF16, [3000, 1, 0, 64, 1333], (8, 16), REAL_HEAD_DIMS, decay="weak", save_states=save_states
    )
    results = []
    for path in ("auto", "portable"):
        monkeypatch.setenv("TIGON_KERNELS", path)
        with poisoned_memory():
            results.append(differentiate(case.ours, leaves(case)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("head_dims", [(16, 8), REAL_HEAD_DIMS], ids=str)
def test_weights_may_stay_in_fp32(device, head_dims):
    case = delta_case(device, BF16, [70, 5], head_dims=head_dims)
    case.inputs |= {name: case.inputs[name].float() for name in WEIGHTS}
    ours = assert_matches_plain(case)
    assert (ours["y"].dtype, ours["grad_conv"].dtype) == (BF16, FP32)


@BOTH_KERNELS
def test_nothing_crosses_a_sequence_boundary(device, dtype, head_dims):
    case = delta_case(device, dtype, PACK, head_dims=head_dims, decay="weak")
    for sample, rows in enumerate(torch.arange(sum(PACK), device=device).split(PACK)):
        inputs = leaves(case)
        y = case.ours(**inputs)["y"][rows]
        y.sum().backward()
        assert torch.equal(project({n: inputs[n].grad for n in PARTS}).any(1).nonzero()[:, 0], rows), sample

        alone = {n: torch.full_like(inputs[n], torch.nan).index_copy(0, rows, inputs[n][rows]) for n in PARTS}
        assert torch.equal(case.ours(**inputs | alone)["y"][rows], y), sample


@BOTH_KERNELS
def test_padding_rows_of_zeros_give_zeros(device, dtype, head_dims):
    case = delta_case(device, dtype, [9, 70], head_dims=head_dims)
    for name in PARTS:
        case.inputs[name][9:] = 0
    inputs = leaves(case)
    with poisoned_memory():
        y = case.ours(**inputs)["y"]
        y[:9].sum().backward()
    assert not y[9:].any()
    assert not any(inputs[name].grad[9:].any() for name in PARTS)


@BOTH_KERNELS
def test_no_tokens_give_zero_gradients(device, dtype, head_dims):
    case = delta_case(device, dtype, [0, 0], head_dims=head_dims)
    with poisoned_memory():
        results = differentiate(case.ours, leaves(case))
    assert results["states"].shape == (2, 4, *head_dims)
    assert not any(result.any() for result in results.values())


@BOTH_KERNELS
@pytest.mark.parametrize("margin", [8, 3], ids=["aligned", "unaligned"])
def test_strided_rows_give_the_same_results(device, dtype, head_dims, margin):
    case = delta_case(device, dtype, [70, 5], head_dims=head_dims)
    boundaries = ops.Boundaries.from_lengths([70, 5]).to(device)

    def strided(**inputs):
        view = F.pad(project(inputs), (margin, margin), value=torch.nan)[:, margin:-margin]
        return {
            "y": ops.delta_rule(view, boundaries, weights_of(inputs), key_heads=2, head_k_dim=head_dims[0])
        }

    expected = differentiate(case.ours, leaves(case))
    del expected["states"]
    torch.testing.assert_close(differentiate(strided, leaves(case)), expected, rtol=0, atol=0)


@EVERY_DTYPE
@pytest.mark.parametrize(("head_dims", "taps"), [((16, 8), 4), ((33, 5), 2), (REAL_HEAD_DIMS, 4)], ids=str)
def test_decoding_steps_continue_a_prefix(device, dtype, head_dims, taps):
    assert_matches_plain(delta_step_case(device, dtype, head_dims, taps))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"key_heads": 3}, "4 value heads cannot share 3 key heads"),
        ({"head_k_dim": 8}, "projected is 136 wide, but .* need 104"),
        ({"head_k_dim": 300}, "key heads have dimension 300"),
        ({"conv": torch.ones(96, 1, 5)}, "conv has 5 taps"),
        ({"conv": torch.ones(95, 1, 4)}, r"conv has shape \[95, 1, 4\]"),
        ({"dt_bias": torch.ones(3)}, r"dt_bias has shape \[3\]"),
        ({"boundaries": ops.Boundaries.from_lengths([4])}, "needs 4 tokens"),
        (
            {"boundaries": ops.Boundaries(torch.tensor([0, 4], dtype=torch.int32), 5, 4)},
            "cu_seqlens must rise",
        ),
    ],
)
def test_errors_name_the_bad_shape(change, message):
    inputs = delta_case("cpu", FP32, [5]).inputs
    options = {"boundaries": ops.Boundaries.from_lengths([5]), "key_heads": 2, "head_k_dim": 16}
    options |= {name: value for name, value in change.items() if name in options}
    with pytest.raises(TigonError, match=message):
        ops.delta_rule(project(inputs), weights=weights_of(inputs | change), **options)


@pytest.mark.parametrize(
    ("conv_state", "state", "message"),
    [
        (torch.zeros(5, 96, 3), torch.zeros(5, 4, 16, 8), r"conv_state has shape \[5, 96, 3\]"),
        (torch.zeros(5, 96, 4), torch.zeros(5, 4, 8, 16), r"state has shape \[5, 4, 8, 16\]"),
        (torch.zeros(5, 96, 4), torch.zeros(5, 4, 16, 8).bfloat16(), "state is bfloat16"),
        (torch.zeros(5, 4, 96).mT, torch.zeros(5, 4, 16, 8), "conv_state is written in place"),
    ],
)
def test_errors_name_the_bad_state(conv_state, state, message):
    inputs = delta_case("cpu", FP32, [5]).inputs
    with pytest.raises(TigonError, match=message):
        ops.delta_step(project(inputs), weights_of(inputs), conv_state, state, key_heads=2, head_k_dim=16)
