import pytest
import torch

from tigon.ops.sinks import GradientBuffer, collecting
from tigon.reference.cases.dense import linear_case
from tigon.reference.cases.experts import experts_case, random_choices
from tigon.reference.cases.loss import loss_case, random_labels
from tigon.reference.catalogue import SMALL
from tigon.reference.compare import differentiate, leaves
from tigon.reference.inputs import normal
from tigon.reference.poison import poisoned_memory

from .compare import BF16, FP16, FP32, assert_accurate, assert_matches_plain

WITH_PARAMETERS = pytest.mark.parametrize(
    "name", [n for n in SMALL if n not in ("activation", "select", "route")]
)
MODES = pytest.mark.parametrize("accumulates", [False, True], ids=["write", "accumulate"])


def _assert_buffers_are_filled(case, dtype, buffer_dtype, accumulates):
    keys = {name: f"grad_{name}" for name in case.parameters}
    exact = differentiate(case.plain, leaves(case, dtype=torch.float64))
    stock = differentiate(case.plain, leaves(case))
    buffers = {}
    for name, key in keys.items():
        # The buffer starts with values of the gradient's magnitude, so that neither hides the other.
        start = normal(case.device, buffer_dtype, *exact[key].shape, scale=exact[key].std().item())
        if accumulates:
            exact[key], stock[key] = start + exact[key], start + stock[key]
        buffers[name] = GradientBuffer(start if accumulates else start.fill_(torch.nan), written=accumulates)

    inputs = leaves(case)
    with poisoned_memory(), collecting([(inputs[name], buffer) for name, buffer in buffers.items()]):
        ours = differentiate(case.ours, inputs)
    assert not ours.keys() & set(keys.values()), "a gradient also reached `.grad`"
    assert all(buffer.written for buffer in buffers.values())
    assert_accurate(
        ours | {keys[name]: buffer.tensor for name, buffer in buffers.items()}, stock, exact, dtype
    )


@WITH_PARAMETERS
@MODES
@pytest.mark.parametrize(
    ("dtype", "buffer_dtype"),
    [(FP32, FP32), (BF16, BF16), (BF16, FP32), (FP16, FP32)],
    ids=["fp32", "bf16", "bf16_into_fp32", "fp16_into_fp32"],
)
def test_gradients_go_to_their_buffers(device, name, accumulates, dtype, buffer_dtype):
    _assert_buffers_are_filled(SMALL[name](device, dtype), dtype, buffer_dtype, accumulates)


# These weights have enough tiles for Hopper's wgrad kernel, and cover each way that a cluster multicasts.
LARGE = {
    "linear_one_row": lambda device: linear_case(device, BF16, 1, 2048, (2048,)),
    "linear_segments": lambda device: linear_case(device, BF16, 129, 2048, (2048, 72, 2040)),
    "linear_even_tiles_in_n": lambda device: linear_case(device, BF16, 1000, 2560, (1400,)),
    "linear_odd_tiles_in_m_and_n": lambda device: linear_case(device, BF16, 163, 2808, (1408,)),
    "loss": lambda device: loss_case(device, BF16, random_labels(257, 5003), 768, 5003),
    "chunked_loss": lambda device: loss_case(
        device, BF16, random_labels(257, 4219), 1024, 4219, chunk_rows=100
    ),
    "experts": lambda device: experts_case(
        device, BF16, random_choices(700, 16, 2, skew=12.0), 16, 1152, 328
    ),
}


@MODES
@pytest.mark.parametrize("name", LARGE)
@pytest.mark.parametrize("buffer_dtype", [BF16, FP32], ids=["bf16", "fp32"])
def test_large_gradients_go_to_their_buffers(gpu_device, accumulates, name, buffer_dtype):
    _assert_buffers_are_filled(LARGE[name](gpu_device), BF16, buffer_dtype, accumulates)


@WITH_PARAMETERS
def test_each_parameter_can_be_frozen_alone(device, name):
    case = SMALL[name](device, FP32)
    for parameter in case.parameters:
        assert f"grad_{parameter}" not in assert_matches_plain(case, [parameter])


@MODES
@pytest.mark.parametrize("name", ["linear", "loss", "experts"])
def test_no_rows_zero_a_new_buffer_and_leave_a_used_one(device, accumulates, name):
    case = {
        "linear": lambda: linear_case(device, BF16, 0, 64, (32,), biases=[0]),
        "loss": lambda: loss_case(device, BF16, torch.full((5,), -100), 64, 203),
        "experts": lambda: experts_case(device, BF16, torch.full((5, 2), -1, dtype=torch.int32), 4, 64, 32),
    }[name]()
    inputs = leaves(case)
    pairs = [
        (inputs[key], GradientBuffer(torch.ones_like(inputs[key], dtype=FP32), accumulates))
        for key in case.parameters
    ]
    with poisoned_memory(), collecting(pairs):
        differentiate(case.ours, inputs)
    assert all((buffer.tensor == float(accumulates)).all() for _, buffer in pairs)


def test_a_wgrad_reaches_an_fp32_buffer_unrounded(device):
    case = linear_case(device, BF16, 129, 72, (64,), biases=[0])
    exact = differentiate(case.plain, leaves(case, dtype=torch.float64))
    inputs = leaves(case)
    buffers = {name: GradientBuffer(torch.empty_like(inputs[name], dtype=FP32)) for name in case.parameters}
    with collecting([(inputs[name], buffer) for name, buffer in buffers.items()]):
        for _ in range(3):
            differentiate(case.ours, inputs)
    expected = {name: 3 * exact[f"grad_{name}"] for name in buffers}
    assert_accurate({name: buffer.tensor for name, buffer in buffers.items()}, expected, expected, FP32)
