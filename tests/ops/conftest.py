import fcntl
import os

import pytest
import torch


@pytest.fixture(autouse=True)
def _same_numbers_every_run():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _return_gpu_memory():
    """Parallel workers share one card, and none can use what another has cached."""
    yield
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def much_memory(tmp_path_factory):
    """Lets one worker at a time run a test that needs tens of GiB on the GPU."""
    if torch.cuda.get_device_properties(0).total_memory < 38 * 2**30:
        pytest.skip("needs a GPU with 40 GB")
    own = tmp_path_factory.getbasetemp()
    common = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with (common / "gpu_memory.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        torch.cuda.empty_cache()
