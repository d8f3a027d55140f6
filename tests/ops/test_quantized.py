import pytest
import torch

from support.devices import ONE_GPU_PATH
from tigon import TigonError, ops
from tigon.ops.library import kernels
from tigon.reference.checks.quantized import check_quantizing
from tigon.reference.compare import faults_among
from tigon.reference.inputs import normal

from .compare import BF16, FP32

BITS = pytest.mark.parametrize("bits", [4, 8])


def round_trip(weight, bits, dtype=FP32):
    return kernels.dequantize(kernels.quantize(weight, bits), dtype).view(weight.shape)


@ONE_GPU_PATH
@BITS
@pytest.mark.parametrize("dtype", [FP32, BF16, torch.float16])
@pytest.mark.parametrize("shape", [(1, 64), (37, 576), (3, 5, 128)], ids=str)
def test_each_value_takes_its_nearest_level(device, bits, dtype, shape):
    assert not faults_among(check_quantizing(device, dtype, bits, shape))
    weight = normal(device, dtype, *shape)
    assert kernels.quantize(weight, bits).nbytes == weight.numel() * (bits + 0.25) / 8


@ONE_GPU_PATH
@BITS
def test_extreme_values_affect_only_their_own_block(device, bits):
    weight = normal(device, BF16, 6, 128)
    plain = round_trip(weight, bits)
    weight[0, :64], weight[1, 3], weight[2, :64], weight[3, 5], weight[4, 63] = (
        0,
        -3e38,
        1e-39,
        torch.nan,
        torch.inf,
    )
    extreme = round_trip(weight, bits)
    assert torch.equal(extreme[:, 64:], plain[:, 64:]) and not extreme[0, :64].any()
    assert extreme[:3].isfinite().all() and extreme[1, 3] == weight[1, 3]
    assert not extreme[3:5, :64].isfinite().any()


@BITS
@pytest.mark.parametrize("dtype", [FP32, BF16])
def test_gemms_and_gradients_match_those_of_the_dequantized_weights(device, bits, dtype):
    weights = [normal(device, dtype, *shape) / 8 for shape in ((128, 128), (4, 128, 128), (4, 128, 64))]
    factors = [normal(device, dtype, *shape) / 8 for shape in ((8, 128), (128, 8), (32, 64), (128, 32))]
    x, routing_weights = normal(device, dtype, 33, 128), normal(device, FP32, 33, 2)
    chosen = (torch.arange(66, dtype=torch.int32, device=device) % 4).view(33, 2)

    def results(matrix, gate_up, down):
        given, a, b, expert_a, expert_b = leaves = [each.clone().requires_grad_() for each in (x, *factors)]
        y = ops.linear(given, [ops.Segment(matrix, None, ops.Adapter(a, b, 2.0))])
        y = ops.experts(
            y, chosen, routing_weights, gate_up, down, adapters=(None, ops.Adapter(expert_a, expert_b, 2.0))
        )
        return y, torch.autograd.grad(y, leaves, x)

    actual = results(*(kernels.quantize(weight, bits) for weight in weights))
    expected = results(*(round_trip(weight, bits, dtype) for weight in weights))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_errors_name_the_bad_input():
    packed = kernels.quantize(torch.ones(4, 64), 4)
    with pytest.raises(TigonError, match="must be 4 or 8"):
        kernels.quantize(torch.ones(4, 64), 2)
    with pytest.raises(TigonError, match="no multiple of 64"):
        kernels.quantize(torch.ones(4, 96), 4)
    for wrong in (packed[1:], packed[:, :-1].clone(), packed.view(torch.int8), packed.float()):
        with pytest.raises(TigonError, match="not what quantize returned"):
            kernels.dequantize(wrong, FP32)
