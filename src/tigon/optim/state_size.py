"""How much memory AdamW takes for each trained element. Whatever predicts memory or traffic asks here."""

from typing import NamedTuple

import torch

# An offloaded state is staged through the device in pages, each on one of a few streams.
PAGE_ELEMENTS = 2**24
OFFLOAD_STREAMS = 3


class StateSize(NamedTuple):
    """AdamW's bytes for each element of a trained parameter, beside the parameter itself."""

    gradient: int
    moments: int  # Both together.
    master: int  # On the device, only the bits of the fp32 master weight that the parameter lacks.
    offloaded_master: int  # In host memory, the whole master weight.

    @property
    def on_device(self) -> int:
        """The moments and the master weight, if they are not offloaded."""
        return self.moments + self.master

    @property
    def update_traffic(self) -> int:
        """The bytes that one update moves.

        Clipping reads the gradient. The update reads it again, and reads and writes both moments and the
        weight, which together with its master's bits is as wide as the gradient.
        """
        return 4 * self.gradient + 2 * self.moments


def state_dtype(dtype: torch.dtype, master_weights: bool) -> torch.dtype:
    """The dtype of the gradient and the moments of a parameter of `dtype`."""
    return torch.float32 if master_weights else dtype


def state_size(dtype: torch.dtype, master_weights: bool) -> StateSize:
    """The state of a parameter of `dtype`. One in fp32, such as an FSDP shard, is its own master."""
    size = state_dtype(dtype, master_weights).itemsize
    missing = size - dtype.itemsize
    return StateSize(gradient=size, moments=2 * size, master=missing, offloaded_master=size if missing else 0)
