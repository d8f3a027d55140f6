"""The declared size of AdamW's state is what the optimizers allocate."""

import pytest
import torch

from tigon.optim.adamw import AdamW
from tigon.optim.cpu_offload import OffloadedAdamW
from tigon.optim.master_weights import SplitMaster
from tigon.optim.state_size import state_size

ELEMENTS = 1024


def state_bytes(optimizer):
    (state,) = optimizer.state().values()
    parts = [part for parts in state.values.values() for part in parts]
    return sum((part.remainder if isinstance(part, SplitMaster) else part).nbytes for part in parts)


@pytest.mark.parametrize("master_weights", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_declared_sizes_are_the_allocated_ones(dtype, master_weights):
    size, parameters = state_size(dtype, master_weights), [(torch.ones(ELEMENTS, dtype=dtype), 0.0, 0.0)]
    resident, offloaded = (
        AdamW(parameters, master_weights),
        OffloadedAdamW(parameters, master_weights, blocks=[]),
    )
    assert resident.gradients[0].tensor.nbytes == ELEMENTS * size.gradient
    assert state_bytes(resident) == ELEMENTS * size.on_device
    assert state_bytes(offloaded) == ELEMENTS * (size.moments + size.offloaded_master)
