"""The codes of weights in FP8, against torch's own rounding."""

import torch

from tigon.ops.fp8 import ALIGNMENT, copy_bytes
from tigon.ops.library import kernels
from tigon.reference.compare import Gap, count_wrong
from tigon.reference.inputs import normal
from tigon.reference.plain_fp8 import E4M3, encoded


def weight_gaps(device: torch.device, dtype: torch.dtype = torch.bfloat16) -> list[Gap]:
    """Sizes spread over the format's whole range and below it, and differ between the experts."""
    experts, rows, cols = 3, 48, 80
    sizes = normal(device, torch.float32, experts, rows, cols, scale=4.0).exp2()
    bank = (sizes * normal(device, torch.float32, experts, rows, cols)).to(dtype)
    copy = torch.empty(copy_bytes([bank]), dtype=torch.uint8, device=device)
    # The first time leaves peaks that suit one expert, and are too large and too small for the others.
    kernels.fp8_weights([bank * bank.new_tensor([-1, 4, 0.25])[:, None, None]], copy)
    kernels.fp8_weights([bank], copy)
    in_rows, in_slabs, peaks = copy.cpu().split(bank.numel())
    codes = torch.stack([encoded(matrix, E4M3, by_row=False)[0] for matrix in bank.cpu()])
    slabs = codes.view(-1, ALIGNMENT, cols).mT
    return [
        count_wrong("rows", in_rows.view(E4M3).double(), codes.flatten()),
        count_wrong("slabs", in_slabs.view(E4M3).double(), slabs.flatten()),
        count_wrong("peaks", peaks.view(torch.float32), bank.abs().amax((1, 2)).float()),
    ]
