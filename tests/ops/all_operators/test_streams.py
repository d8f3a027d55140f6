import pytest
import torch

from tigon.reference.catalogue import SMALL
from tigon.reference.compare import leaves
from tigon.reference.poison import poisoned_memory

from ..compare import BF16, FP32

EVERY_OPERATOR = pytest.mark.parametrize("name", SMALL)
DELAY_CYCLES = 50_000_000


def _both_passes(case, before_each=lambda: None):
    """Runs forward and backward. It copies nothing from the host, since that would wait for the stream."""
    inputs = leaves(case)
    before_each()
    outputs = [result for result in case.ours(**inputs).values() if result.requires_grad]
    before_each()
    gradients = torch.autograd.grad(outputs, list(inputs.values()), [torch.ones_like(t) for t in outputs])
    return [tensor.detach() for tensor in (*outputs, *gradients)]


@EVERY_OPERATOR
@pytest.mark.parametrize("dtype", [FP32, BF16], ids=["fp32", "bf16"])
def test_kernels_run_on_the_current_stream(gpu_device, name, dtype):
    case = SMALL[name](gpu_device, dtype)
    with poisoned_memory():  # Poisoning also makes attention deterministic, which rounds differently.
        expected = _both_passes(case)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), poisoned_memory():
        _both_passes(case)  # A stream's first use allocates, which may wait for the device.
        # A kernel on another stream would finish during the delay, and poison would then cover its result.
        actual = _both_passes(case, lambda: torch.cuda._sleep(DELAY_CYCLES))
    torch.cuda.synchronize()
    torch.testing.assert_close(actual, expected)


@EVERY_OPERATOR
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_no_operator_reads_back_from_the_gpu(gpu_device, name):
    case = SMALL[name](gpu_device, BF16)
    expected = _both_passes(case)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = _both_passes(case)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(actual, expected)
