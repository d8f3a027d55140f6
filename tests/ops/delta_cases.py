"""The gated delta layer in plain torch, token by token, and inputs for it."""

import torch
import torch.nn.functional as F

from tigon import ops

from .compare import Case

EPS = 1e-3  # Large enough that leaving it out shows in fp32.
PARTS = ("q", "k", "v", "z", "b", "a")
WEIGHTS = ops.DeltaWeights._fields[:4]
# The least and the greatest of the heads' rates. A token's g is about minus its head's rate.
DECAYS = {"usual": (0.02, 2.0), "weak": (1e-6, 1e-3), "strong": (4.0, 100.0)}


def _wide(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _unit(x):
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _plain_sample(q, k, v, z, b, a, conv, log_rate, step_bias, norm):
    """Rounds where transformers does. Returns the output and the last state."""
    dtype, group = v.dtype, v.shape[1] // k.shape[1]
    x = F.pad(torch.cat([t.flatten(1) for t in (q, k, v)], 1), (0, 0, conv.shape[-1], 0))
    sums = (_wide(x).unfold(0, conv.shape[-1], 1)[1:] * _wide(conv[:, 0].to(dtype))).sum(-1)
    mixed = _wide(F.silu(sums.to(dtype))).split([t.shape[1] * t.shape[2] for t in (q, k, v)], 1)
    q, k, v = (part.view(t.shape) for part, t in zip(mixed, (q, k, v), strict=True))
    q, k = (t.repeat_interleave(group, 1) for t in (_unit(q) * q.shape[-1] ** -0.5, _unit(k)))
    decays = (-_wide(log_rate).exp() * F.softplus(_wide(a) + step_bias)).exp()

    state, reads = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]), [v[:0]]
    for query, key, value, beta, decay in zip(q, k, v, _wide(b.sigmoid()), decays, strict=True):
        state = state * decay[:, None, None]
        error = value - (state * key[..., None]).sum(1)
        state = state + key[..., None] * (beta[:, None] * error)[:, None]
        reads.append((state * query[..., None]).sum(1)[None])
    o = _wide(torch.cat(reads).to(dtype))
    normed = norm * (o * (o.square().mean(-1, keepdim=True) + EPS).rsqrt()).to(dtype)
    return (normed * F.silu(_wide(z))).to(dtype).flatten(1), state.detach()


def project(inputs):
    return torch.cat([inputs[name].flatten(1) for name in PARTS], 1)


def weights_of(inputs):
    return ops.DeltaWeights(*(inputs[name] for name in WEIGHTS), EPS)


def delta_case(device, dtype, lengths, heads=(2, 4), sizes=(16, 8), *, taps=4, decay="usual", beta_scale=1.0):
    """`heads` and `sizes` are the keys' and the values'. Each part of the input is judged on its own."""
    tokens, boundaries = sum(lengths), ops.Boundaries.from_lengths(lengths).to(device)
    keys, values = zip(heads, sizes, strict=True)

    def ours(**inputs):
        states = []
        y = ops.delta_rule(
            project(inputs),
            boundaries,
            weights_of(inputs),
            key_heads=heads[0],
            key_size=sizes[0],
            states=states,
        )
        return {"y": y, "states": states[0]}

    def reference(**inputs):
        samples = zip(*(inputs[name].split(lengths) for name in PARTS), strict=True)
        ys, states = zip(
            *(_plain_sample(*sample, *weights_of(inputs)[:4]) for sample in samples), strict=True
        )
        return {"y": torch.cat(ys), "states": torch.stack(states)}

    inputs = {
        "q": torch.randn(tokens, *keys),
        "k": torch.randn(tokens, *keys),
        "v": torch.randn(tokens, *values),
        "z": torch.randn(tokens, *values),
        "b": torch.randn(tokens, heads[1]) * beta_scale,
        "a": torch.randn(tokens, heads[1]),
        "conv": torch.randn(2 * heads[0] * sizes[0] + heads[1] * sizes[1], 1, taps) * taps**-0.5,
        "log_rate": torch.linspace(*torch.tensor(DECAYS[decay]).log(), heads[1]),
        "step_bias": torch.randn(heads[1]) * 0.3 + 0.5,
        "norm": torch.randn(sizes[1]) * 0.3 + 1.0,
    }
    return Case(ours, reference, {name: t.to(device, dtype) for name, t in inputs.items()}, WEIGHTS)
