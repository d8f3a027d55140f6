"""The gated delta layer in plain torch, token by token, and inputs for it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon import ops
from tigon.reference.compare import Case, Tensors
from tigon.reference.inputs import EPS
from tigon.reference.plain import wide

PARTS = ("q", "k", "v", "z", "b", "a")
WEIGHTS = ops.DeltaWeights._fields[:4]
# The least and the greatest of the heads' rates. A token's g is about minus its head's rate.
DECAYS = {"usual": (0.02, 2.0), "weak": (1e-6, 1e-3), "strong": (4.0, 100.0)}


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _plain_sample(parts: Sequence[Tensor], weights: ops.DeltaWeights) -> tuple[Tensor, Tensor]:
    """Rounds where transformers does. Returns the output and the last state."""
    (q, k, v, z, b, a), (conv, log_rate, step_bias, norm, _) = parts, weights
    dtype, group = v.dtype, v.shape[1] // k.shape[1]
    x = F.pad(torch.cat([t.flatten(1) for t in (q, k, v)], 1), (0, 0, conv.shape[-1], 0))
    sums = (wide(x).unfold(0, conv.shape[-1], 1)[1:] * wide(conv[:, 0].to(dtype))).sum(-1)
    mixed = wide(F.silu(sums.to(dtype))).split([t.shape[1] * t.shape[2] for t in (q, k, v)], 1)
    q, k, v = (part.view(t.shape) for part, t in zip(mixed, (q, k, v), strict=True))
    q, k = (t.repeat_interleave(group, 1) for t in (_unit(q) * q.shape[-1] ** -0.5, _unit(k)))
    decays = (-wide(log_rate).exp() * F.softplus(wide(a) + step_bias)).exp()

    state, reads = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]), [v[:0]]
    for query, key, value, beta, decay in zip(q, k, v, wide(b.sigmoid()), decays, strict=True):
        state = state * decay[:, None, None]
        error = value - (state * key[..., None]).sum(1)
        state = state + key[..., None] * (beta[:, None] * error)[:, None]
        reads.append((state * query[..., None]).sum(1)[None])
    o = wide(torch.cat(reads).to(dtype))
    normed = norm * (o * (o.square().mean(-1, keepdim=True) + EPS).rsqrt()).to(dtype)
    return (normed * F.silu(wide(z))).to(dtype).flatten(1), state.detach()


def project(inputs: Tensors) -> Tensor:
    return torch.cat([inputs[name].flatten(1) for name in PARTS], 1)


def weights_of(inputs: Tensors) -> ops.DeltaWeights:
    return ops.DeltaWeights(**{name: inputs[name] for name in WEIGHTS}, eps=EPS)


def delta_case(
    device: torch.device,
    dtype: torch.dtype,
    lengths: list[int],
    heads: tuple[int, int] = (2, 4),
    sizes: tuple[int, int] = (16, 8),
    *,
    taps: int = 4,
    decay: str = "usual",
    beta_scale: float = 1.0,
    keeps: bool = False,
) -> Case:
    """`heads` and `sizes` are the keys' and the values'. Each part of the input is judged on its own."""
    tokens, boundaries = sum(lengths), ops.Boundaries.from_lengths(lengths).to(device)
    keys, values = zip(heads, sizes, strict=True)

    def ours(**inputs: Tensor) -> Tensors:
        states: list[Tensor] = []
        y = ops.delta_rule(
            project(inputs),
            boundaries,
            weights_of(inputs),
            key_heads=heads[0],
            key_size=sizes[0],
            states=states,
            keeps_states=keeps,
        )
        return {"y": y, "states": states[0]}

    def reference(**inputs: Tensor) -> Tensors:
        samples = zip(*(inputs[name].split(lengths) for name in PARTS), strict=True)
        ys, states = zip(*(_plain_sample(sample, weights_of(inputs)) for sample in samples), strict=True)
        return {"y": torch.cat(ys), "states": torch.stack(states)}

    least, greatest = torch.tensor(DECAYS[decay]).log()
    inputs = {
        "q": torch.randn(tokens, *keys),
        "k": torch.randn(tokens, *keys),
        "v": torch.randn(tokens, *values),
        "z": torch.randn(tokens, *values),
        "b": torch.randn(tokens, heads[1]) * beta_scale,
        "a": torch.randn(tokens, heads[1]),
        "conv": torch.randn(2 * heads[0] * sizes[0] + heads[1] * sizes[1], 1, taps) * taps**-0.5,
        "log_rate": torch.linspace(least, greatest, heads[1]),
        "step_bias": torch.randn(heads[1]) * 0.3 + 0.5,
        "norm": torch.randn(sizes[1]) * 0.3 + 1.0,
    }
    return Case(ours, reference, {name: t.to(device, dtype) for name, t in inputs.items()}, WEIGHTS)


def delta_step_case(device: torch.device, dtype: torch.dtype, sizes: tuple[int, int], taps: int = 4) -> Case:
    """Three samples go on from a prefix, a token at a time. It has no gradient."""
    rows, length, prefix = 3, 12, 5
    whole = delta_case(device, dtype, [length] * rows, sizes=sizes, taps=taps)
    boundaries = ops.Boundaries.from_lengths([prefix] * rows).to(device)

    def latest(projected: Tensor, end: int) -> Tensor:
        return projected.view(rows, length, -1)[:, end - taps : end, : len(whole.inputs["conv"])].mT

    def bits(x: Tensor) -> Tensor:
        return x.float().contiguous().view(torch.int32)

    @torch.no_grad()
    def ours(**inputs: Tensor) -> Tensors:
        weights, projected = weights_of(inputs), project(inputs).view(rows, length, -1)
        recent, states = latest(projected, prefix).contiguous(), list[Tensor]()
        first = projected[:, :prefix].flatten(0, 1)
        start = ops.delta_rule(first, boundaries, weights, key_heads=2, key_size=sizes[0], states=states)
        steps = [
            ops.delta_step(token, weights, recent, states[0], key_heads=2, key_size=sizes[0])[:, None]
            for token in projected.unbind(1)[prefix:]
        ]
        y = torch.cat([start.view(rows, prefix, -1), *steps], 1).flatten(0, 1)
        return {"y": y, "states": states[0], "recent": bits(recent)}

    @torch.no_grad()
    def reference(**inputs: Tensor) -> Tensors:
        return whole.plain(**inputs) | {"recent": bits(latest(project(inputs), length))}

    return Case(ours, reference, whole.inputs)
