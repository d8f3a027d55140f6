"""Tests MXFP8's bytes against torchao's, and its operators against the same roundings in plain PyTorch."""

from functools import partial

import pytest
import torch

from tigon import ops
from tigon.errors import TigonError
from tigon.ops.fp8.state import Fp8State
from tigon.ops.sinks import GradientBuffer, collecting
from tigon.reference.cases.chunked_experts import chunked_experts_case
from tigon.reference.cases.dense import linear_case, mlp_case, norm_linear_case
from tigon.reference.checks.mxfp8 import buffer_of, check_mxfp8_weights
from tigon.reference.compare import differentiate, errors, leaves
from tigon.reference.inputs import normal
from tigon.reference.poison import poisoned_memory

from .compare import BF16, FP16, FP32, assert_matches_plain, assert_within_bounds
from .test_fp8 import operands, routed, swiglu

CASES = {
    "one_row": partial(linear_case, rows=1, in_features=32, widths=(32,)),
    "linear": partial(linear_case, rows=137, in_features=160, widths=(160, 32, 96), biases=[0, 2], adds=True),
    "linear_lora": partial(linear_case, rows=137, in_features=96, widths=(64, 32), ranks=(8, 3)),
    "norm_linear": partial(norm_linear_case, rows=256, in_features=256, widths=(256, 128)),
    "mlp": swiglu(150, 160, 192),
    "mlp_lora": swiglu(270, 96, 64, rank=4),
    "mlp_recomputed": swiglu(270, 96, 64, save=ops.SaveMode.INPUT),
    "biased_gelu": partial(mlp_case, rows=237, width=64, inner=96, kind="gelu_tanh", vision=True),
    "experts": routed([0, 5, 0, 128, 17, 0, 300, 48, 0], 160, 96, adds=True),
    "expert_lora": routed([5, 0, 237], 96, 64, ranks=(8, 4)),
    "experts_recomputed": routed([5, 0, 237], 96, 64, save=ops.SaveMode.INPUT),
    "expert_lora_recomputed": routed([5, 0, 237], 96, 64, ranks=(8, 4), save=ops.SaveMode.INPUT),
}
FROZEN = [
    ("linear", ["x"]),
    ("linear", ["weight0"]),
    ("linear", ["weight1"]),
    ("mlp", ["down"]),
    ("mlp_lora", ["weight0", "weight1", "down"]),
    ("experts", ["down"]),
    ("experts", ["gate_up"]),
    ("experts_recomputed", ["gate_up", "down"]),
    ("expert_lora", ["gate_up", "down"]),
]
SHAPES = {
    "whole tiles": [(256, 384)],
    "one block": [(32, 32)],
    "stacked within tiles": [(160, 96), (32, 96), (224, 96)],
    "experts": [(3, 160, 288)],
}


def mxfp8():
    return Fp8State("mxfp8")


def project(x, weight, grad_y):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    with poisoned_memory():
        y = ops.linear(x, [ops.Segment(weight, fp8=mxfp8())])
        y.backward(grad_y)
    return y.detach(), x.grad, weight.grad


def unrounded(x, weight, grad_y):
    return x @ weight.T, grad_y @ weight, grad_y.T @ x


@pytest.mark.parametrize("shapes", SHAPES)
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_weights_have_the_bytes_of_the_plain_cast(device, shapes, dtype):
    assert_within_bounds(check_mxfp8_weights(device, dtype, SHAPES[shapes]))


@pytest.mark.parametrize("shapes", SHAPES)
def test_weights_have_torchaos_bytes(device, shapes):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")

    def cast(matrix):
        mode = mx.ScaleCalculationMode.RCEIL
        scales, data = mx.to_mx(matrix, torch.float8_e4m3fn, 32, mode, is_swizzled_scales=True)
        return data, scales

    assert_within_bounds(check_mxfp8_weights(device, BF16, SHAPES[shapes], cast))


@pytest.mark.parametrize("rows", [1, 137, 256])
def test_a_saved_input_is_the_cast_of_its_transpose_padded_with_zeros(device, rows):
    x, weight, _ = operands(device, rows, 160, 32)
    with poisoned_memory():
        y = ops.linear(x, [ops.Segment(weight.requires_grad_(), fp8=mxfp8())])
    (saved,) = (each for each in y.grad_fn.saved_tensors if each is not None and each.dtype == torch.uint8)
    assert torch.equal(saved.cpu().flatten(), buffer_of([x.cpu().T]))


@pytest.mark.parametrize("name", CASES)
def test_results_match_the_same_roundings_in_plain_pytorch(device, name):
    assert_matches_plain(CASES[name](device, BF16, fp8=mxfp8()))


@pytest.mark.parametrize(("name", "frozen"), FROZEN)
def test_frozen_parts(device, name, frozen):
    assert_matches_plain(CASES[name](device, BF16, fp8=mxfp8()), frozen)


def test_large_operands_repeat_bit_for_bit(gpu_device):
    for build in (swiglu(4437, 1056, 608), routed([0, 3000, 1, 700, 129], 1056, 320)):
        case = build(gpu_device, BF16, fp8=mxfp8())
        first, second = assert_matches_plain(case), differentiate(case.ours, leaves(case))
        torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(
    "build",
    [CASES["mlp"], CASES["experts"], partial(chunked_experts_case, cuts=(0, 9, 400), width=96, inner=64)],
    ids=["mlp", "experts", "all_to_all_chunks"],
)
def test_results_are_within_the_formats_noise_of_unrounded_ones(device, build):
    """Rounding to 3 bits of mantissa errs by 2.7%, and an MLP's gradients pass about eight such casts."""
    torch.manual_seed(0)
    case = build(device, BF16, fp8=mxfp8())
    with poisoned_memory():
        ours = differentiate(case.ours, leaves(case))
    torch.manual_seed(0)
    exact = differentiate(build(device, BF16, fp8=None).plain, leaves(case, dtype=torch.float64))
    assert 0.02 < max(errors(ours[key], exact[key])[0] for key in exact) < 0.1


@pytest.mark.parametrize("which", [0, 2], ids=["x", "gradient"])
@pytest.mark.parametrize("factor", [0, 1e-20, 1e25])
def test_an_outlier_token_does_not_affect_the_others(device, which, factor):
    given = operands(device, 100, 160, 96)
    usual = project(*given)
    given[which][7] *= factor
    found, exact = project(*given), unrounded(*(each.double() for each in given))
    for ours, before in zip(found[:2], usual, strict=False):
        assert torch.equal(ours[8:], before[8:])
    assert all(errors(ours, expected)[0] < 0.05 for ours, expected in zip(found, exact, strict=True))


@pytest.mark.parametrize("which", range(3), ids=["x", "weight", "gradient"])
@pytest.mark.parametrize("value", [torch.inf, torch.nan])
def test_saturation_hides_no_infinity_or_nan(device, which, value):
    given = operands(device, 100, 160, 96)
    given[which][3, 5] = value
    for ours, plain in zip(project(*given), unrounded(*(each.float() for each in given)), strict=True):
        assert torch.equal(ours.isfinite(), plain.isfinite())


def assert_passes_accumulate(case, fp8, dtype):
    fp8.copy_budget = 2**30
    once, inputs = differentiate(case.ours, leaves(case)), leaves(case)
    buffers = {
        key: GradientBuffer(torch.full_like(inputs[key], torch.nan, dtype=dtype)) for key in case.parameters
    }
    with collecting([(inputs[key], buffer) for key, buffer in buffers.items()]), fp8.caching_weights():
        for _ in range(3):
            assert torch.equal(differentiate(case.ours, inputs)["y"], once["y"])
    assert fp8.copies
    for key, buffer in buffers.items():
        assert errors(buffer.tensor, 3 * once[f"grad_{key}"].double())[0] < 2 * torch.finfo(BF16).eps


@pytest.mark.parametrize("name", ["linear", "experts"])
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_passes_accumulate_in_sinks_with_cached_weights(device, name, dtype):
    fp8 = mxfp8()
    assert_passes_accumulate(CASES[name](device, BF16, fp8=fp8), fp8, dtype)


@pytest.mark.parametrize("dtype", [FP32, FP16])
def test_weights_may_be_stored_in_another_dtype(device, dtype):
    x, weight, grad_y = operands(device, 100, 160, 96)
    weight = (weight * 64).round()
    assert torch.equal(project(x, weight.to(dtype), grad_y)[0], project(x, weight, grad_y)[0])


def test_no_rows(device):
    y, grad_x, grad_weight = project(*operands(device, 0, 160, 96))
    assert (y.shape, grad_x.shape) == ((0, 96), (0, 160))
    assert not grad_weight.any()


def test_unsupported_operands_are_refused(device):
    with pytest.raises(TigonError, match="a weight is 80 x 160, but MXFP8 needs multiples of 32"):
        project(*operands(device, 100, 160, 80))
    x, weight = normal(device, BF16, 4, 32), normal(device, BF16, 32, 32)
    with pytest.raises(TigonError, match="in one recipe"):
        ops.linear(x, [ops.Segment(weight, fp8=mxfp8()), ops.Segment(weight, fp8=Fp8State())])
    with pytest.raises(TigonError, match="the recipe is 'nvfp4'"):
        ops.linear(x, [ops.Segment(weight, fp8=Fp8State("nvfp4"))])
