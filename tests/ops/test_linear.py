import pytest
import torch
import torch.nn.functional as F

from support.devices import ONE_GPU_PATH
from tigon import ops
from tigon.reference import plain
from tigon.reference.cases.dense import activation_case, linear_case
from tigon.reference.compare import Case
from tigon.reference.inputs import normal

from .compare import BF16, EVERY_DTYPE, FP32, SHORT_DTYPES, assert_matches_plain

pytestmark = ONE_GPU_PATH

EVERY_ACTIVATION = pytest.mark.parametrize("kind", ["swiglu", "geglu", "gelu_tanh", "gelu_erf"])


@EVERY_DTYPE
@EVERY_ACTIVATION
# At a width of 12, [gate | up] is aligned as a whole but its second half is not.
@pytest.mark.parametrize(("rows", "width"), [(0, 64), (1, 4304), (127, 768), (129, 37), (3001, 12)])
def test_activation_matches_plain(device, dtype, kind, rows, width):
    assert_matches_plain(activation_case(device, dtype, rows, width, kind))


@EVERY_DTYPE
@EVERY_ACTIVATION
def test_activation_saturates_without_nan(device, dtype, kind):
    gate = torch.tensor([[-6e4, -1e3, -100, -88, 88, 100, 1e3, 6e4]], dtype=dtype, device=device)
    x = torch.cat([gate, torch.ones_like(gate)], 1) if kind.endswith("glu") else gate.clone()
    y = ops.activation(x.requires_grad_(), kind)
    y.backward(torch.ones_like(y))
    torch.testing.assert_close(y, gate.relu())
    torch.testing.assert_close(x.grad[:, :8], (gate > 0).to(dtype))


@EVERY_DTYPE
@pytest.mark.parametrize("adds", [False, True], ids=["alone", "residual"])
@pytest.mark.parametrize(
    ("rows", "in_features", "widths", "before", "biases"),
    [
        (0, 64, (32, 16), "swiglu", [0]),
        (1, 2048, (64, 16), "none", [1]),
        (127, 768, (256,), "swiglu", []),
        (129, 4304, (72,), "gelu_tanh", [0]),
        (17, 4608, (40,), "gelu_erf", [0]),
        (33, 37, (19, 5, 43), "geglu", [0, 2]),
        (33, 64, (1,), "none", [0]),
        (2500, 64, (40, 37), "none", [0, 1]),
    ],
)
def test_linear_matches_plain(device, dtype, adds, rows, in_features, widths, before, biases):
    assert_matches_plain(
        linear_case(device, dtype, rows, in_features, widths, before=before, biases=biases, adds=adds)
    )


@SHORT_DTYPES
@pytest.mark.parametrize("adds", [False, True], ids=["alone", "residual"])
def test_linear_under_autocast(device, dtype, adds):
    case = linear_case(device, FP32, 65, 136, (64, 24), before="swiglu", biases=[0], adds=adds)
    # Under autocast, the activation's input is the 16-bit output of another GEMM.
    case.inputs["x"] = case.inputs["x"].to(dtype)
    assert assert_matches_plain(case, autocast=dtype)["y"].dtype == (FP32 if adds else dtype)


@pytest.mark.parametrize("before", ["none", "swiglu"])
@pytest.mark.parametrize(
    "frozen",
    [["x"], ["residual"], ["weight1"], ["weight0", "weight1"], ["x", "weight0", "weight1"]],
    ids="+".join,
)
def test_linear_with_some_inputs_frozen(device, before, frozen):
    case = linear_case(device, BF16, 65, 136, (64, 24), before=before, biases=[0], adds=True)
    assert_matches_plain(case, frozen)


@EVERY_DTYPE
def test_a_convolution_weight_embeds_patches(device, dtype):
    shape = (3, 2, 16, 16)

    def reference(x, weight, bias):
        if x.dtype != torch.float64:
            return {"y": plain.gemm(x, weight.flatten(1), bias)}
        return {"y": F.conv3d(x.view(-1, *shape), weight, bias).flatten(1)}

    inputs = {
        "x": normal(device, dtype, 24, 1536),
        "weight": normal(device, dtype, 40, *shape, scale=0.03),
        "bias": normal(device, dtype, 40),
    }
    case = Case(lambda x, weight, bias: {"y": ops.linear(x, [ops.Segment(weight, bias)])}, reference, inputs)
    assert_matches_plain(case, frozen=["x"])
