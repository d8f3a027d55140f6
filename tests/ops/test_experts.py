import pytest
import torch

from support.trace import OperatorTrace
from tigon import ops
from tigon.ops.library import kernels
from tigon.ops.segments import flatten
from tigon.reference.cases.chunked_experts import chunked_experts_case
from tigon.reference.cases.experts import choices_of_sizes, experts_case, random_choices
from tigon.reference.compare import differentiate, leaves
from tigon.reference.poison import poisoned_memory

from .compare import BF16, EVERY_DTYPE, FP32, SHORT_DTYPES, assert_matches_plain


@EVERY_DTYPE
# Tiles are 128 x 256, with a K of 64 on Hopper and 32 elsewhere. If the inner width is a multiple of 64, rows
# are gathered and the activation is fused. Otherwise on Hopper, whether a side has an even number of tiles
# decides which operand a cluster shares. Odd widths take a kernel without tensor cores.
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "width", "inner"),
    [
        (0, 4, 2, 64, 32),
        (1, 8, 2, 64, 32),
        (127, 4, 2, 24, 16),
        (129, 3, 2, 512, 256),
        (129, 3, 2, 328, 320),
        (700, 512, 10, 40, 64),
        (129, 3, 2, 328, 392),
        (129, 3, 2, 264, 136),
        (65, 5, 3, 37, 19),
        (65, 5, 3, 64, 12),
        (1500, 16, 4, 72, 40),
    ],
)
def test_experts_match_plain(device, dtype, tokens, experts, top_k, width, inner):
    chosen = random_choices(tokens, experts, top_k)
    assert_matches_plain(experts_case(device, dtype, chosen, experts, width, inner, adds=tokens % 2 == 1))


@SHORT_DTYPES
@pytest.mark.parametrize(
    ("width", "inner"), [(1152, 328), (2560, 256), (4304, 136), (520, 1536), (1096, 576)]
)
def test_blocks_that_take_many_tiles_match_plain(gpu_device, dtype, width, inner):
    assert_matches_plain(
        experts_case(gpu_device, dtype, random_choices(3001, 12, 4, skew=6.0), 12, width, inner)
    )


# On the portable path, a block schedules about 125 of its tiles at a time, or 40 for SwiGLU's gradient.
@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize(
    ("tokens", "experts", "top_k", "width", "inner"), [(600, 1024, 2, 2304, 8), (90_000, 8, 8, 8, 64)]
)
def test_blocks_that_schedule_tiles_twice_match_plain(gpu_device, tokens, experts, top_k, width, inner):
    chosen = random_choices(tokens, experts, top_k)
    assert_matches_plain(experts_case(gpu_device, BF16, chosen, experts, width, inner))


# On the portable path, the wgrad GEMM holds the gather index for 768 of a group's rows at a time.
def test_groups_around_the_length_of_the_held_index_match_plain(gpu_device):
    sizes = [752, 768, 769, 0, 1536, 1553]
    assert_matches_plain(experts_case(gpu_device, BF16, choices_of_sizes(sizes), len(sizes), 264, 64))


# On Hopper, the blocks of a cluster split the columns of a group's last 128 rows or fewer between them. The
# tiles are found 32 groups at a time.
@pytest.mark.parametrize(("width", "inner"), [(776, 384), (512, 576)])
def test_short_tiles_among_empty_and_large_groups_match_plain(gpu_device, width, inner):
    sizes = [1, 64, 65, 128, 129, 257, 384, 385, *[0] * 60, 3, 700]
    assert_matches_plain(experts_case(gpu_device, BF16, choices_of_sizes(sizes), len(sizes), width, inner))


def test_gradients_of_fp32_expert_weights_over_many_tiles(gpu_device):
    case = experts_case(gpu_device, FP32, random_choices(3001, 12, 4, skew=6.0), 12, 1096, 576)
    assert_matches_plain(case, autocast=BF16)


@pytest.mark.usefixtures("much_memory")
def test_the_shape_of_the_30b_model_matches_plain(gpu_device):
    chosen = random_choices(2048, 128, 8, skew=3.0)
    assert_matches_plain(experts_case(gpu_device, BF16, chosen, 128, 2048, 768, adds=True))


@EVERY_DTYPE
# The wgrad GEMM takes a group 16 rows at a time, in pipeline stages of 64 rows on Hopper and 32 elsewhere.
@pytest.mark.parametrize(
    "sizes",
    [[5, 0, 17, 0], [0, 0, 0, 300], [16, 32, 48, 64, 65, 1], [127, 128, 129, 0, 257], [192, 193, 384, 385]],
    ids=str,
)
@pytest.mark.parametrize("inner", [64, 72])
def test_empty_groups_get_zero_gradients_on_every_pass(device, dtype, sizes, inner):
    case = experts_case(device, dtype, choices_of_sizes(sizes), len(sizes), 136, inner)
    first = assert_matches_plain(case)
    for name in ("grad_gate_up", "grad_down"):
        assert first[name].flatten(1).any(1).tolist() == [size > 0 for size in sizes]
    with poisoned_memory():
        second = differentiate(case.ours, leaves(case))
    torch.testing.assert_close(second, first, rtol=0, atol=0)


@EVERY_DTYPE
@pytest.mark.parametrize("first_expert", [0, 3, 5, 8])
def test_a_range_of_experts_ignores_the_other_choices(device, dtype, first_expert):
    chosen = random_choices(129, 8, 2)
    chosen[100:] = -1
    assert_matches_plain(experts_case(device, dtype, chosen, 3, 72, 64, adds=True, first_expert=first_expert))


def test_ranges_of_experts_add_up_to_the_whole(device):
    chosen = random_choices(65, 8, 3).to(device)
    x, weights, gate_up, down = experts_case(device, FP32, chosen, 8, 72, 40).inputs.values()
    low = ops.experts(x, chosen, weights, gate_up[:3], down[:3])
    both = ops.experts(x, chosen, weights, gate_up[3:], down[3:], residual=low, first_expert=3)
    torch.testing.assert_close(both, ops.experts(x, chosen, weights, gate_up, down), rtol=1e-5, atol=1e-5)


@EVERY_DTYPE
@pytest.mark.parametrize("inner", [40, 64])
def test_nan_in_one_token_stays_with_its_expert(device, dtype, inner):
    chosen = choices_of_sizes([5, 20, 17])
    case = experts_case(device, dtype, chosen, 3, 72, inner)
    is_hit = chosen[:, 0] == 1
    case.inputs["x"][is_hit.to(device)] = torch.nan
    results = differentiate(case.ours, leaves(case))
    assert results["y"].isnan().any(1).tolist() == is_hit.tolist()
    for name in ("grad_gate_up", "grad_down"):
        assert results[name].flatten(1).isnan().any(1).tolist() == [False, True, False]


@pytest.mark.parametrize(
    "frozen", [["gate_up"], ["down"], ["gate_up", "down"], ["x", "weights"]], ids="+".join
)
def test_experts_with_some_inputs_frozen(device, frozen):
    assert_matches_plain(experts_case(device, BF16, random_choices(65, 4, 2), 4, 72, 64), frozen)


@pytest.mark.parametrize("inner", [40, 128])
def test_recomputing_the_gate_up_gemm_gives_the_same_bits(device, inner):
    chosen = random_choices(300, 4, 2).to(device)
    case = experts_case(device, BF16, chosen, 4, 72, inner)

    def saving_only_the_input(x, weights, gate_up, down):
        return {"y": ops.experts(x, chosen, weights, gate_up, down, save=ops.SaveMode.INPUT)}

    results = [differentiate(function, leaves(case)) for function in (case.ours, saving_only_the_input)]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("weight_dtype", [BF16, FP32], ids=["bf16", "fp32 under autocast"])
@pytest.mark.parametrize("cuts", [(700,), (9, 400), (300, 300), (0, 5), (100, 200, 300)], ids=str)
@pytest.mark.parametrize(("width", "inner"), [(328, 320), (72, 40)])
def test_wgrads_deferred_over_several_chunks_match_plain(device, weight_dtype, cuts, width, inner):
    case = chunked_experts_case(device, weight_dtype, cuts, width, inner)
    assert_matches_plain(case, autocast=BF16 if weight_dtype is FP32 else None)


def test_frozen_experts_allocate_no_gradient(device):
    case = experts_case(device, BF16, random_choices(65, 4, 2), 4, 72, 40)
    inputs = leaves(case, frozen=case.parameters)
    with OperatorTrace() as trace:
        differentiate(case.ours, inputs)
    assert trace.calls["tigon::experts_backward"] == 1
    assert not {inputs[name].shape for name in case.parameters} & set(trace.allocated)


@SHORT_DTYPES
def test_experts_under_autocast(device, dtype):
    case = experts_case(device, FP32, random_choices(129, 4, 2), 4, 136, 64, adds=True)
    assert assert_matches_plain(case, autocast=dtype)["y"].dtype == FP32


@pytest.mark.parametrize("experts", [8, 128])
def test_only_routed_rows_are_computed(device, experts):
    chosen = random_choices(64, experts, 2).to(device)
    x, weights, *expert_weights = experts_case(device, BF16, chosen, experts, 64, 32).inputs.values()
    with poisoned_memory():
        plan = kernels.sort_by_expert(chosen, 0, experts)
        _, pre_activation, *_ = kernels.experts_forward(
            x, None, weights, plan, *flatten(map(ops.Segment, expert_weights)), "", [], True, False
        )
    # Rows that were not computed keep their poison, and those that only align a group are zero.
    computed = pre_activation[~pre_activation.isnan().any(1)]
    assert computed.any(1).sum() == 64 * 2
    assert len(computed) == sum(size + -size % 16 for size in chosen.flatten().bincount().tolist())


def test_the_operators_called_do_not_depend_on_the_number_of_experts(device):
    calls = []
    for experts in (8, 128):
        case = experts_case(device, BF16, random_choices(64, experts, 2), experts, 64, 32)
        with OperatorTrace() as trace:
            differentiate(case.ours, leaves(case))
        calls.append(trace.calls)
    assert calls[0] == calls[1]
    assert calls[0]["tigon::experts_forward"] == 1


def test_evaluation_takes_the_same_path_as_training(device):
    case = experts_case(device, BF16, random_choices(64, 8, 2), 8, 64, 32)
    with OperatorTrace() as training:
        expected = case.ours(**leaves(case))["y"]
    with torch.no_grad(), OperatorTrace() as evaluation:
        actual = case.ours(**leaves(case))["y"]
    assert evaluation.named("tigon::") == training.named("tigon::")
    assert torch.equal(actual, expected)
