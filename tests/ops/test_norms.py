import pytest
import torch

from support.devices import ONE_GPU_PATH
from tigon import ops
from tigon.reference.cases.dense import norm_case, norm_linear_case
from tigon.reference.inputs import normal

from .compare import BF16, EVERY_DTYPE, FP32, SHORT_DTYPES, assert_matches_plain

pytestmark = ONE_GPU_PATH

KINDS = {
    "rms": {},
    "add_rms": {"adds": True},
    "layer": {"centered": True, "bias": True},
    "add_layer": {"centered": True, "bias": True, "adds": True},
}
EVERY_KIND = pytest.mark.parametrize("kind", KINDS)
# On a GPU, odd widths are loaded an element at a time, and widths past 8,192 take a kernel of their own.
# Thousands of rows make the backward pass's blocks loop, and with more than 2,048 blocks the weight's
# gradient is summed in two levels.
SHAPES = [
    (0, 64),
    (1, 2048),
    (127, 1152),
    (129, 2560),
    (9, 4608),
    (5, 8192),
    (5, 8200),
    (2, 32768),
    (33, 37),
    (5, 4095),
    (5003, 64),
]


@EVERY_DTYPE
@EVERY_KIND
@pytest.mark.parametrize(("rows", "width"), SHAPES)
def test_norm_matches_plain(device, dtype, kind, rows, width):
    assert_matches_plain(norm_case(device, dtype, rows, width, **KINDS[kind]))


@EVERY_DTYPE
def test_layer_norm_without_a_bias(device, dtype):
    assert_matches_plain(norm_case(device, dtype, 17, 136, centered=True))


def test_layer_norm_keeps_a_small_spread_around_a_large_mean(device):
    x = normal(device, FP32, 8, 1152, mean=1000.0)
    y = ops.layer_norm(x, torch.ones(1152, device=device), None, 1e-6)
    # E[x^2] - E[x]^2 would be several percent off here.
    torch.testing.assert_close(y.std(1, correction=0), torch.ones(8, device=device), rtol=1e-5, atol=0)


@SHORT_DTYPES
def test_squares_past_the_range_of_fp16_do_not_overflow(device, dtype):
    x = torch.full((3, 64), 8192.0, dtype=dtype, device=device)
    assert torch.equal(ops.rms_norm(x, torch.ones_like(x[0]), 1e-6), torch.ones_like(x))


def test_a_row_of_zeros_stays_zero(device):
    x = torch.zeros(2, 64, device=device)
    assert torch.equal(ops.rms_norm(x, torch.ones_like(x[0]), 1e-6), x)


@SHORT_DTYPES
def test_an_fp32_residual_takes_a_16_bit_delta(device, dtype):
    case = norm_case(device, FP32, 33, 136, adds=True)
    case.inputs["delta"] = case.inputs["delta"].to(dtype)
    results = assert_matches_plain(case)
    assert (results["y"].dtype, results["sum"].dtype) == (dtype, FP32)


@EVERY_DTYPE
@pytest.mark.parametrize(
    ("rows", "in_features", "widths", "centered", "biases"),
    [
        (0, 64, (32, 16), True, [0]),
        (1, 2048, (64, 16, 16), False, []),
        (127, 256, (256, 64, 64), False, [0, 2]),
        (129, 1152, (216,), True, [0]),
        (33, 37, (19, 5, 43), True, [1]),
        (2500, 64, (40, 40), False, [0, 1]),
        (130, 256, (512, 256, 32, 32), False, []),
        (130, 256, (1,), False, []),
    ],
)
def test_norm_linear_matches_plain(device, dtype, rows, in_features, widths, centered, biases):
    assert_matches_plain(
        norm_linear_case(device, dtype, rows, in_features, widths, centered=centered, biases=biases)
    )


@SHORT_DTYPES
@pytest.mark.parametrize("centered", [False, True])
def test_norm_linear_under_autocast(device, dtype, centered):
    case = norm_linear_case(device, FP32, 65, 136, (64, 24), centered=centered, biases=[1])
    assert assert_matches_plain(case, autocast=dtype)["y"].dtype == dtype


@pytest.mark.parametrize(
    "frozen", [["weight0"], ["weight0", "weight1"], ["weight", "bias", "x"]], ids="+".join
)
def test_norm_linear_with_some_inputs_frozen(device, frozen):
    case = norm_linear_case(device, BF16, 65, 136, (64, 24), centered=True, biases=[1])
    assert_matches_plain(case, frozen)
