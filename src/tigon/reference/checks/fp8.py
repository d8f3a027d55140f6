"""The codes of weights in FP8, against torch's own rounding."""

import torch

from tigon.ops.fp8.state import ALIGNMENT, WeightCopy, copy_bytes
from tigon.ops.library import kernels
from tigon.optim.adamw import AdamW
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


def followed_gaps(
    device: torch.device,
    dtype: torch.dtype = torch.bfloat16,
    *,
    master_weights: bool = False,
    gradient_scale: float = 1.0,
) -> list[Gap]:
    """An optimizer that writes the copies, against one that does not. Updates change some scales."""
    shapes = [(7,), (48, 2064), (3, 48, 80), (16, 2064)]
    ours = [normal(device, dtype, *shape, scale=0.01) for shape in shapes]
    ours[2][0] *= 1000
    plain = [weight.clone() for weight in ours]
    copies = [
        WeightCopy(weights, torch.zeros(copy_bytes(weights), dtype=torch.uint8, device=device))
        for weights in ([ours[3], ours[1]], [ours[2]])
    ]
    first, second = (AdamW([(p, 0.1, 0.0) for p in each], master_weights) for each in (ours, plain))
    for _ in range(3):
        for one, other in zip(ours, plain, strict=True):
            one.grad = gradient_scale * normal(device, dtype, *one.shape)
            other.grad = one.grad.clone()
        first.step(copies=copies)
        second.step()
    afresh = [WeightCopy(copy.weights, torch.zeros_like(copy.codes)).fresh() for copy in copies]
    return [
        count_wrong("weights", *(torch.cat([p.flatten() for p in each]) for each in (ours, plain))),
        count_wrong("copies", torch.cat([copy.codes for copy in copies]), torch.cat(afresh)),
    ]
