"""Projections of a few tokens, as a decode step runs them."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from support.devices import PORTABLE, TUNED
from tigon import TigonError, ops
from tigon.ops.execution import executing
from tigon.ops.library import kernel_path, kernels
from tigon.reference import plain
from tigon.reference.cases.decoding import while_decoding
from tigon.reference.cases.dense import linear_case, mlp_case, norm_linear_case
from tigon.reference.compare import Case
from tigon.reference.inputs import EPS, normal

from .compare import BF16, FP32, assert_matches_plain

BITS = pytest.mark.parametrize("bits", [None, 8, 4])


def launches(case):
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        case.ours(**case.inputs)
        torch.cuda.synchronize()
    return [event.name for event in profiler.events() if event.device_type.name == "CUDA"]


@BITS
@pytest.mark.parametrize("rows", [1, 8, 9, 16, 17, 33, 65])
def test_a_norm_and_adapted_segments(device, rows, bits):
    case = norm_linear_case(device, BF16, rows, 448, (264, 5, 139, 48), biases=[0, 3], ranks=(16, 0, 8, 136))
    assert_matches_plain(while_decoding(case, bits))


@pytest.mark.parametrize("rows", [1, 16, 17, 33, 80, 97, 128, 129])
@pytest.mark.parametrize("ranks", [(), (16, 0, 8, 136)])
def test_segments_that_suit_hoppers_kernel(gpu_device, rows, ranks):
    case = norm_linear_case(gpu_device, BF16, rows, 1096, (264, 8, 136, 64), biases=[0, 3], ranks=ranks)
    assert_matches_plain(while_decoding(case))


@BITS
@pytest.mark.parametrize(
    ("rows", "width", "inner"),
    [(1, 64, 64), (13, 2560, 1216), (30, 2560, 1216), (4, 192, 9728), (120, 512, 9728)],
)
@pytest.mark.parametrize("rank", [0, 24])
def test_an_mlp(gpu_device, rows, width, inner, rank, bits):
    case = mlp_case(gpu_device, BF16, rows, width, inner, "swiglu", rank=rank)
    assert_matches_plain(while_decoding(case, bits))


@pytest.mark.parametrize("residual_dtype", [BF16, FP32])
def test_fp32_factors_and_residuals(gpu_device, residual_dtype):
    case = linear_case(gpu_device, BF16, 11, 128, (72,), adds=True, ranks=(8,))
    factors = {name: each.float() for name, each in case.inputs.items() if name not in ("x", "weight0")}
    case.inputs |= factors | {"residual": factors["residual"].to(residual_dtype)}
    with torch.no_grad():
        expected = case.ours(**case.inputs)["y"]
    y = while_decoding(case).ours(**case.inputs)["y"]
    assert y.dtype == residual_dtype
    torch.testing.assert_close(y, expected, rtol=2**-7, atol=2**-6)


def test_a_zero_centered_norm(device):
    def ours(x, weight, matrix):
        return {"y": ops.norm_linear(x, ops.Norm(weight, EPS, "rms_from_one"), [ops.Segment(matrix)])[0]}

    def reference(x, weight, matrix):
        return {"y": plain.linear(plain.rms_norm_from_one(x, weight, EPS), [ops.Segment(matrix)])}

    shapes = {"x": (3, 256), "weight": (256,), "matrix": (200, 256)}
    inputs = {name: normal(device, BF16, *shape, scale=0.1) for name, shape in shapes.items()}
    assert_matches_plain(while_decoding(Case(ours, reference, inputs)))


@pytest.mark.parametrize(
    "build",
    [
        lambda device: mlp_case(device, BF16, 3, 72, 40, "swiglu", rank=8),
        lambda device: mlp_case(device, BF16, 3, 68, 64, "swiglu"),
        lambda device: mlp_case(device, BF16, 3, 64, 40, "swiglu", rank=3),
        lambda device: mlp_case(device, BF16, 3, 64, 128, "geglu"),
        lambda device: mlp_case(device, BF16, 3, 64, 128, "swiglu", vision=True),
        lambda device: mlp_case(device, FP32, 5, 64, 128, "swiglu"),
    ],
    ids=["ragged", "width", "rank", "activation", "norm", "dtype"],
)
def test_odd_operands(gpu_device, build):
    assert_matches_plain(while_decoding(build(gpu_device)))


@pytest.mark.parametrize("gpu_device", [PORTABLE], indirect=True)  # Hopper has another kernel for bf16.
@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_weights_give_the_bits_of_dequantized_ones(gpu_device, bits):
    case = while_decoding(original := mlp_case(gpu_device, BF16, 7, 320, 448, "swiglu", rank=8), bits)
    assert torch.equal(case.ours(**case.inputs)["y"], while_decoding(original).ours(**case.inputs)["y"])


@pytest.mark.parametrize(
    ("gpu_device", "bits"),
    [pytest.param(*each, marks=TUNED.marks) for each in [("cuda", None), ("cuda", 4), ("portable", 4)]],
    indirect=["gpu_device"],
)
def test_a_row_does_not_depend_on_the_others(gpu_device, bits):
    case = while_decoding(mlp_case(gpu_device, BF16, 45, 1024, 1536, "swiglu", rank=8), bits)
    x = case.inputs["x"]
    x[40:] = torch.nan
    together = case.ours(**case.inputs)["y"]
    for rows in (slice(3, 4), slice(7, 20), slice(15, 40)):
        assert torch.equal(case.ours(**case.inputs | {"x": x[rows]})["y"], together[rows])


@BITS
@pytest.mark.parametrize(("rank", "count"), [(0, 2), (16, 4)])
def test_a_projection_is_one_launch_and_its_adapters_another(gpu_device, bits, rank, count):
    names = launches(while_decoding(mlp_case(gpu_device, BF16, 4, 256, 512, "swiglu", rank=rank), bits))
    if bits is None and kernel_path(gpu_device) == "hopper":
        assert "norm_forward" in names.pop(0)
    assert len(names) == count and all("decode_gemm" in name for name in names)


def test_errors_name_the_bad_input(gpu_device):
    x, weight = normal(gpu_device, BF16, 3, 128), normal(gpu_device, BF16, 64, 128)
    with torch.no_grad(), executing("decoding"):
        with pytest.raises(TigonError, match="residual"):
            ops.linear(x, [ops.Segment(weight)], residual=x)
        with pytest.raises(TigonError, match="weight is 128 wide"):
            ops.linear(x[:, :64], [ops.Segment(kernels.quantize(weight, 4))])
