"""What quantising does to a weight, in plain torch."""

import torch


def nf4_levels():
    """From their definition: evenly spaced quantiles of a normal distribution on each side of an exact 0."""
    edge = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(0.5, edge, n, dtype=torch.float64)) for n in (8, 9))
    return torch.cat([-below.flip(0)[:-1], above]) / above[-1]


def rounded(weight, bits):
    """In fp64."""
    levels = nf4_levels() if bits == 4 else torch.arange(-127, 128, dtype=torch.float64) / 127
    blocks = weight.cpu().double().unflatten(-1, (-1, 64))
    scales = blocks.abs().amax(-1, keepdim=True).bfloat16().double()
    nearest = torch.bucketize((blocks / scales).nan_to_num(), (levels[1:] + levels[:-1]) / 2)
    return (levels[nearest] * scales).flatten(-2)
