"""Checks the FP8 copies of weights against torch's own casts."""

import torch

from tigon.ops.fp8.recipes import TILE_ROWS, copy_bytes
from tigon.ops.fp8.state import WeightCopy
from tigon.ops.library import kernels
from tigon.optim.adamw import AdamW
from tigon.reference.compare import MeasuredError, count_wrong
from tigon.reference.inputs import normal
from tigon.reference.plain_fp8 import E4M3, cast_to_fp8


def check_fp8_weights(device: torch.device, dtype: torch.dtype = torch.bfloat16) -> list[MeasuredError]:
    """Checks a cast of expert weights whose magnitudes differ, and span E4M3's whole range and below it."""
    experts, rows, cols = 3, 48, 80
    magnitudes = normal(device, torch.float32, experts, rows, cols, scale=4.0).exp2()
    weights = (magnitudes * normal(device, torch.float32, experts, rows, cols)).to(dtype)
    copy = torch.empty(copy_bytes([weights]), dtype=torch.uint8, device=device)
    # The first cast leaves amaxes that are right for one expert, too large for one and too small for one.
    kernels.fp8_cast_weights([weights * weights.new_tensor([-1, 4, 0.25])[:, None, None]], copy, "fp8")
    kernels.fp8_cast_weights([weights], copy, "fp8")
    rowwise, columnwise, amaxes = copy.cpu().split(weights.numel())
    expected = torch.stack([cast_to_fp8(matrix, E4M3, per_row=False)[0] for matrix in weights.cpu()])
    transposed = expected.view(-1, TILE_ROWS, cols).mT
    return [
        count_wrong("rowwise", rowwise.view(E4M3).double(), expected.flatten()),
        count_wrong("columnwise", columnwise.view(E4M3).double(), transposed.flatten()),
        count_wrong("amaxes", amaxes.view(torch.float32), weights.abs().amax((1, 2)).float()),
    ]


def check_adamw_fp8_copies(
    device: torch.device,
    dtype: torch.dtype = torch.bfloat16,
    *,
    master_weights: bool = False,
    gradient_scale: float = 1.0,
) -> list[MeasuredError]:
    """Compares an AdamW that writes the FP8 copies with one that does not. The updates change some scales."""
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
    recast = [WeightCopy(copy.weights, torch.zeros_like(copy.data)).refreshed() for copy in copies]
    return [
        count_wrong("weights", *(torch.cat([p.flatten() for p in each]) for each in (ours, plain))),
        count_wrong("copies", torch.cat([copy.data for copy in copies]), torch.cat(recast)),
    ]
