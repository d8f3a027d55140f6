"""An fp32 master weight as its bf16 weight and 16 more bits, which saves two bytes and loses nothing."""

from typing import NamedTuple

import torch
from torch import Tensor

_CHUNK = 2**20  # Masters are converted so many elements at a time, so that none is ever held whole.


class SplitMaster(NamedTuple):
    """A run of a master weight, as flat int16 views of its two halves. See csrc/kernels/adamw/update.h."""

    weight: Tensor
    remainder: Tensor

    def numel(self) -> int:
        return self.weight.numel()

    def read(self) -> Tensor:
        """Returns the fp32 values."""
        return (self.weight.int() << 16).add_(self.remainder).view(torch.float32)

    def copy_(self, master: Tensor) -> None:
        """Sets both halves from fp32 values."""
        bits = master.to(self.weight.device, torch.float32).view(torch.int32)
        self.weight.copy_((bits + 0x8000) >> 16)
        self.remainder.copy_(bits)


def split_master(weight: Tensor, remainder: Tensor) -> list[SplitMaster]:
    """Views a weight and its remainder as consecutive runs of the master."""
    halves = (half.detach().view(-1).view(torch.int16).split(_CHUNK) for half in (weight, remainder))
    return list(map(SplitMaster, *halves))


def start_from(master: Tensor, weight: Tensor) -> Tensor:
    """Rounds the master into the weight as a cast does, and returns the remainder.

    DPO's reference is such a cast, and must start equal. Where a cast rounds a tie towards zero, the
    remainder would be one too large for its 16 bits, so that master loses one ulp.
    """
    remainder = torch.zeros_like(weight, requires_grad=False)
    if master.dtype != weight.dtype:
        for part, values in zip(split_master(weight, remainder), master.flatten().split(_CHUNK), strict=True):
            bits = values.float().view(torch.int32)
            part.copy_((bits - (bits & 0x1FFFF == 0x8000).int()).view(torch.float32))
    return remainder
