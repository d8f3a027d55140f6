"""Tests the FP8 operators against the same roundings in plain PyTorch, and against unrounded GEMMs."""

from functools import partial
from itertools import pairwise

import pytest
import torch

from tigon import ops
from tigon.errors import TigonError
from tigon.ops.fp8.state import Fp8State
from tigon.ops.sinks import GradientBuffer, collecting
from tigon.ops.wgrad_queue import ExpertWgrad, WgradTerm
from tigon.reference.cases.chunked_experts import chunked_experts_case
from tigon.reference.cases.dense import linear_case, mlp_case, norm_linear_case
from tigon.reference.cases.experts import choices_of_sizes, experts_case, random_choices
from tigon.reference.checks.fp8 import check_adamw_fp8_copies, check_fp8_weights
from tigon.reference.compare import FP32_BOUND, differentiate, errors, leaves
from tigon.reference.inputs import normal
from tigon.reference.plain_fp8 import E4M3, E5M2, fp8_linear
from tigon.reference.poison import poisoned_memory

from .compare import BF16, FP16, FP32, assert_matches_plain, assert_within_bounds

CPU = torch.device("cpu")


def routed(sizes, *shape, **options):
    return lambda *where, fp8: experts_case(
        *where, choices_of_sizes(sizes), len(sizes), *shape, fp8=fp8, **options
    )


def swiglu(rows, width, inner, **options):
    return partial(mlp_case, rows=rows, width=width, inner=inner, kind="swiglu", **options)


# A small error before a cast moves a few FP8 values by a whole step, so cases need enough rows to average
# that out.
SMALL = {
    "one_row": partial(linear_case, rows=1, in_features=16, widths=(16,)),
    "linear": partial(linear_case, rows=37, in_features=80, widths=(64, 16, 48), biases=[0, 2], adds=True),
    "linear_lora": partial(
        linear_case, rows=37, in_features=80, widths=(64, 16), ranks=(8, 3), before="swiglu"
    ),
    "norm_linear": partial(norm_linear_case, rows=130, in_features=272, widths=(272, 32)),
    "layer_norm_lora": partial(
        norm_linear_case, rows=37, in_features=80, widths=(32,), centered=True, ranks=(4,)
    ),
    "mlp": swiglu(150, 144, 192),
    "narrow_mlp": swiglu(237, 48, 80),
    "mlp_lora": swiglu(270, 80, 64, rank=4),
    "mlp_recomputed": swiglu(270, 80, 64, save=ops.SaveMode.INPUT),
    "biased_gelu": partial(mlp_case, rows=237, width=48, inner=64, kind="gelu_tanh", vision=True),
    "experts": routed([5, 0, 17, 0, 150, 48], 144, 64, adds=True),
    "wide_experts": routed([5, 0, 217], 512, 64),
    "narrow_experts": routed([5, 0, 217], 48, 48),
    "expert_lora": routed([5, 0, 237], 80, 64, ranks=(8, 4)),
    "narrow_expert_lora": routed([5, 0, 237], 48, 80, ranks=(8, 4)),
    "experts_recomputed": routed([5, 0, 237], 80, 64, save=ops.SaveMode.INPUT),
    "expert_lora_recomputed": routed([5, 0, 237], 80, 64, ranks=(8, 4), save=ops.SaveMode.INPUT),
    "all_to_all_chunks": partial(chunked_experts_case, cuts=(0, 9, 400, 500, 900), width=80, inner=64),
}
# These cases give each block several tiles, overlap epilogues with the next tile, and split the K of the
# wgrad GEMM into several chunks.
LARGE = {
    "linear": partial(linear_case, rows=8437, in_features=1040, widths=(640, 208, 208), adds=True),
    "large_k_linear": partial(linear_case, rows=301, in_features=4176, widths=(80,)),
    "norm_linear_lora": partial(
        norm_linear_case, rows=8400, in_features=1040, widths=(640, 192), ranks=(16, 16)
    ),
    "mlp": swiglu(6437, 2064, 1216),
    "mlp_lora": swiglu(3000, 2064, 1216, rank=8),
    "experts": lambda *where, fp8: experts_case(
        *where, random_choices(7001, 12, 4, 6.0), 12, 2064, 576, fp8=fp8
    ),
    "expert_lora": lambda *where, fp8: experts_case(
        *where, random_choices(2001, 12, 4), 12, 1040, 320, ranks=(8, 8), fp8=fp8
    ),
    "experts_wider_than_shared_memory": routed([70, 0, 317], 144, 7312),
}


@pytest.mark.parametrize("name", SMALL)
def test_operators_round_as_the_fp8_recipe_says(device, name):
    assert_matches_plain(SMALL[name](device, BF16, fp8=Fp8State()))


@pytest.mark.parametrize("name", SMALL)
def test_with_fp32_activations_only_the_gemm_operands_are_rounded(name):
    """A value within fp32's error of a tie may round either way, which moves a row or a column by a step."""
    case = SMALL[name](CPU, FP32, fp8=Fp8State())
    ours, exact = (
        differentiate(case.ours, leaves(case)),
        differentiate(case.plain, leaves(case, dtype=torch.float64)),
    )
    assert ours.keys() == exact.keys()
    for key, expected in exact.items():
        is_off = (ours[key] - expected).abs() > 10 * FP32_BOUND * expected.square().mean().sqrt()
        assert is_off.double().mean() < 0.02, key


@pytest.mark.parametrize("name", LARGE)
def test_large_gemms_match_the_reference_and_are_deterministic(gpu_device, name):
    case = LARGE[name](gpu_device, BF16, fp8=Fp8State())
    first, second = assert_matches_plain(case), differentiate(case.ours, leaves(case))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["linear", "mlp", "experts"])
def test_results_are_within_fp8_noise_of_the_unrounded_ones(device, name):
    """A cast to E4M3 errs by 2.7%, and one to E5M2 by 5.3%. An MLP's gradients pass about eight casts."""
    torch.manual_seed(0)
    case = SMALL[name](device, BF16, fp8=Fp8State())
    ours = differentiate(case.ours, leaves(case))
    torch.manual_seed(0)
    exact = differentiate(SMALL[name](device, BF16, fp8=None).plain, leaves(case, dtype=torch.float64))
    assert 0.02 < max(errors(ours[key], exact[key])[0] for key in exact) < 0.1


@pytest.mark.parametrize(
    ("name", "frozen"),
    [
        ("linear", ["x"]),
        ("linear", ["weight1"]),
        ("linear_lora", ["weight0", "weight1"]),
        ("norm_linear", ["weight0", "weight1"]),
        ("mlp", ["down"]),
        ("mlp", ["weight0", "weight1"]),
        ("mlp_lora", ["weight0", "weight1", "down"]),
        ("experts", ["down"]),
        ("experts", ["gate_up"]),
        ("experts", ["gate_up", "down"]),
        ("experts_recomputed", ["down"]),
        ("experts_recomputed", ["gate_up"]),
        ("experts_recomputed", ["gate_up", "down"]),
        ("expert_lora", ["gate_up", "down"]),
        ("expert_lora_recomputed", ["gate_up", "down"]),
    ],
)
def test_gradients_match_with_some_inputs_frozen(device, name, frozen):
    assert_matches_plain(SMALL[name](device, BF16, fp8=Fp8State()), frozen)


@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_weights_are_cast_as_torch_casts_them(device, dtype):
    assert_within_bounds(check_fp8_weights(device, dtype))


@pytest.mark.parametrize(("dtype", "master_weights"), [(FP32, False), (BF16, False), (BF16, True)])
@pytest.mark.parametrize("gradient", [1.0, torch.nan], ids=["updated", "skipped"])
def test_adamw_writes_the_same_copies_and_weights(device, dtype, master_weights, gradient):
    measured = check_adamw_fp8_copies(device, dtype, master_weights=master_weights, gradient_scale=gradient)
    assert_within_bounds(measured)


def project(x, weight, grad_y, fp8=True):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    with poisoned_memory():
        y = ops.linear(x, [ops.Segment(weight, fp8=Fp8State())]) if fp8 else x @ weight.T
        y.backward(grad_y)
    return y.detach(), x.grad, weight.grad


def operands(device, rows=100, in_features=144, width=80):
    return [
        normal(device, BF16, *shape) for shape in ((rows, in_features), (width, in_features), (rows, width))
    ]


@pytest.mark.parametrize("which", range(3), ids=["x", "weight", "gradient"])
@pytest.mark.parametrize("rows", [slice(None), slice(16, 48)], ids=["all", "some"])
def test_zeros_stay_zeros(device, which, rows):
    given = operands(device)
    given[which][rows] = 0
    for ours, exact in zip(project(*given), project(*(t.double() for t in given), fp8=False), strict=True):
        assert not ours[exact == 0].any()
        assert errors(ours, exact)[0] < 0.08


@pytest.mark.parametrize("which", [0, 2], ids=["x", "gradient"])
@pytest.mark.parametrize("factor", [1e-20, 1e4, 1e25])
def test_an_outlier_token_does_not_affect_the_others(device, which, factor):
    given = operands(device)
    usual = project(*given)
    given[which][7] *= factor
    found, exact = project(*given), project(*(t.double() for t in given), fp8=False)
    for ours, before in zip(found[:2], usual, strict=False):
        assert torch.equal(ours[8:], before[8:])
    assert all(errors(ours, expected)[0] < 0.08 for ours, expected in zip(found, exact, strict=True))


@pytest.mark.parametrize("which", range(3), ids=["x", "weight", "gradient"])
def test_an_outlier_channel_leaves_the_others_accurate(device, which):
    given = operands(device)
    given[which][:, 0] *= 1000
    grad_weight, exact = project(*given)[2], project(*(t.double() for t in given), fp8=False)[2]
    assert errors(grad_weight[1:, 1:], exact[1:, 1:])[0] < 0.08


@pytest.mark.parametrize("name", ["mlp", "experts"])
@pytest.mark.parametrize("factor", [0.0, 1e6])
def test_blocks_stay_finite(device, name, factor):
    case = SMALL[name](device, BF16, fp8=Fp8State())
    for key in {"x", "gate_up", "weight1"} & case.inputs.keys():
        case.inputs[key][: len(case.inputs[key]) // 2] *= factor
    with poisoned_memory():
        assert all(each.isfinite().all() for each in differentiate(case.ours, leaves(case)).values())


@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_a_loose_amax_bound_costs_the_expert_gradient_no_precision(device, factor):
    """The largest gradient and the largest derivative lie in different columns, so the bound is loose."""
    case = SMALL["experts"](device, BF16, fp8=Fp8State())
    case.inputs["down"][:, :, 0] *= factor
    case.inputs["gate_up"][:, -1] *= factor
    ours = differentiate(case.ours, leaves(case))["grad_gate_up"]
    exact = differentiate(case.plain, leaves(case, dtype=torch.float64))["grad_gate_up"]
    assert errors(ours[4, 1:63], exact[4, 1:63])[0] < 0.05


@pytest.mark.parametrize("key", ["x", "gate_up", "down"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_experts_propagate_an_infinity_or_a_nan(device, key, value):
    case = SMALL["experts"](device, BF16, fp8=Fp8State())
    case.inputs[key].view(-1)[-1] = value
    found = differentiate(case.ours, leaves(case))
    assert not any(found[name].isfinite().all() for name in ("y", "grad_x", "grad_gate_up"))


@pytest.mark.parametrize("which", range(3), ids=["x", "weight", "gradient"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_saturation_hides_no_infinity_or_nan(device, which, value):
    given = operands(device)
    given[which][3, 5] = value
    for ours, plain in zip(project(*given), project(*(t.float() for t in given), fp8=False), strict=True):
        assert ours.isfinite().all() == plain.isfinite().all()


def test_a_long_wgrad_sum_of_one_sign_keeps_its_magnitude(device):
    """Hopper's tensor cores truncate as they accumulate. In one chunk, this sum would lose far more."""
    x, weight, grad_y = operands(device, rows=20000, in_features=64, width=64)
    x, grad_y = x + 3, grad_y + 3
    exact = weight.double().requires_grad_()
    fp8_linear(x.double(), exact).backward(grad_y.double())
    assert errors(project(x, weight, grad_y)[2], exact.grad)[0] < 0.03


@pytest.mark.parametrize("name", ["linear", "mlp", "experts"])
@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("defers", [False, True])
def test_passes_accumulate_in_sinks_with_cached_weights(device, name, dtype, defers):
    fp8 = Fp8State()
    fp8.copy_budget = 2**30
    case = SMALL[name](device, BF16, fp8=fp8)
    once, inputs = differentiate(case.ours, leaves(case)), leaves(case)
    buffers = {
        key: GradientBuffer(torch.full_like(inputs[key], torch.nan, dtype=dtype)) for key in case.parameters
    }
    with collecting([(inputs[key], buffer) for key, buffer in buffers.items()]), fp8.caching_weights():
        for _ in range(5):
            fp8.wgrads.is_open = defers
            assert torch.equal(differentiate(case.ours, inputs)["y"], once["y"])
    assert fp8.copy_budget < 2**30
    for key, buffer in buffers.items():
        assert errors(buffer.tensor, 5 * once[f"grad_{key}"].double())[0] < 2 * torch.finfo(BF16).eps


def mostly_zeros(rows, cols, generator):
    samples = torch.randint(8, (rows, cols), generator=generator)
    return (samples == 0).float() - (samples == 1).float()


def wgrad_operands(values, height, offsets, scale, device):
    """The first `height` columns are the gradient's FP8 values, and the others are the input's."""
    gradient, inputs = (
        part.unflatten(0, (-1, 16)).transpose(1, 2).contiguous().to(fp8_dtype).view(torch.uint8)
        for part, fp8_dtype in ((values[:, :height], E5M2), (values[:, height:], E4M3))
    )
    amax = torch.tensor([scale * torch.finfo(E5M2).max])
    return [WgradTerm(*(each.to(device) for each in (offsets.int(), gradient, inputs, amax)))]


@pytest.mark.slow
@pytest.mark.parametrize(
    "scales", [(1,), (1, 1, 1, 1), (1, 2, 2, 1), (2, 2, 1), (1, 2, 1, 2), (1, 1, 1, 1, 2), (1, 2**-45)]
)
@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("accumulates", [False, True])
def test_every_fp8_tile_of_every_pass_counts_once(device, scales, dtype, accumulates):
    """The sums are small integers, which nothing rounds. The FP8 tiles after the last expert's hold NaN."""
    height, width, padding_tiles = 272, 400, 9
    generator = torch.Generator().manual_seed(len(scales))
    counts = torch.tensor([0, 0, 1, 2, 3, 7, 8, 9, 16, 33])[torch.randint(10, (5, 40), generator=generator)]
    counts[:, :4] = torch.tensor([0, 1, 33, 70])
    counts[0, 4], counts[1:, 5], counts[:-1, 6] = 131, 0, 0
    expected, passes = torch.zeros(40, height, width), []
    for scale, tiles in zip(scales, counts, strict=False):
        offsets = 16 * torch.cat([tiles.new_zeros(1), tiles.cumsum(0)])
        values = mostly_zeros(offsets[-1] + 16 * padding_tiles, height + width, generator)
        values[offsets[-1] :] = torch.nan
        for expert, (first, end) in enumerate(pairwise(offsets)):
            expected[expert] += scale * values[first:end, :height].T @ values[first:end, height:]
        passes += wgrad_operands(values, height, offsets, scale, device)
    assert expected.abs().max() < 256
    sink = torch.full_like(expected, 0 if accumulates else torch.nan, dtype=dtype, device=device)
    if accumulates:
        is_inactive = counts[: len(scales)].sum(0) == 0
        sink[is_inactive] = expected[is_inactive] = 7
    ExpertWgrad(sink, accumulates, torch.randperm(40, dtype=torch.int32).to(device), passes).finish()
    assert torch.equal(sink.float().cpu(), expected)


@pytest.mark.parametrize(
    ("height", "width"),
    [(208, 144), (1552, 1552), (2448, 1936), (1872, 2320)],
    ids=["split", "unsplit", "last rows split", "last columns split"],
)
@pytest.mark.parametrize("dtype", [FP32, BF16])
@pytest.mark.parametrize("accumulates", [False, True])
def test_every_output_tile_of_a_dense_wgrad_is_computed_once(gpu_device, height, width, dtype, accumulates):
    """An H100 runs 66 tiles of 256 x 256 at a time, and splits those of a last wave of up to 33 tiles."""
    values = mostly_zeros(2416, height + width, torch.Generator().manual_seed(0)).to(gpu_device)
    expected = values[:, :height].T @ values[:, height:] + 7 * accumulates
    assert expected.abs().max() < 128
    sink = torch.full((1, height, width), 7 if accumulates else torch.nan, dtype=dtype, device=gpu_device)
    passes = wgrad_operands(values, height, torch.tensor([0, len(values)]), 1, gpu_device)
    ExpertWgrad(sink, accumulates, torch.zeros(1, dtype=torch.int32, device=gpu_device), passes).finish()
    assert torch.equal(sink[0].float(), expected)


@pytest.mark.parametrize(("height", "width"), [(128, 24), (24, 128)])
def test_a_gradient_whose_dimensions_are_not_multiples_of_16_is_refused(device, height, width):
    passes = wgrad_operands(torch.ones(128, height + width), height, torch.tensor([0, 128]), 1, device)
    sink, order = (
        torch.zeros(1, height, width, device=device),
        torch.zeros(1, dtype=torch.int32, device=device),
    )
    with pytest.raises(TigonError, match=f"{height} x {width}, but FP8 needs multiples of 16"):
        ExpertWgrad(sink, False, order, passes).finish()


def test_an_fp8_copy_is_refreshed_when_its_weight_changes(device):
    fp8, (x, weight, _) = Fp8State(), operands(device)
    fp8.copy_budget = 2**30
    segments = [ops.Segment(weight.requires_grad_(), fp8=fp8)]
    with fp8.caching_weights():
        first = ops.linear(x, segments)
    weight.data.mul_(2)
    assert torch.equal(ops.linear(x, segments), 2 * first)
    with fp8.caching_weights():
        assert torch.equal(ops.linear(x, segments), 2 * first)


def test_an_empty_batch_gives_a_zero_weight_gradient(device):
    y, grad_x, grad_weight = project(*operands(device, rows=0))
    assert (y.shape, grad_x.shape) == ((0, 80), (0, 144))
    assert not grad_weight.any()


def test_unsupported_shapes_dtypes_and_mixtures_are_refused(device):
    with pytest.raises(TigonError, match="a weight is 72 x 144, but FP8 needs multiples of 16"):
        project(*operands(device, width=72))
    with pytest.raises(TigonError, match="activations are float16, but FP8 needs bfloat16"):
        project(*(each.to(FP16) for each in operands(device)))
    x, weight, _ = operands(device)
    with pytest.raises(TigonError, match="must all be in FP8, or none"):
        ops.linear(x, [ops.Segment(weight, fp8=Fp8State()), ops.Segment(weight)])
