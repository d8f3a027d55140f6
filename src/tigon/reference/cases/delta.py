"""Test cases for the gated delta layer, with a token-by-token reference in plain PyTorch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon import ops
from tigon.reference.cases.forests import on_tokens, sharing
from tigon.reference.compare import Case, Tensors
from tigon.reference.inputs import EPS
from tigon.reference.plain import upcast

PARTS = ("q", "k", "v", "z", "b", "a")
WEIGHTS = ops.DeltaWeights._fields[:4]
# Each entry is the range of the heads' decay rates, exp(a_log). A token's g is about minus its head's rate.
DECAYS = {"usual": (0.02, 2.0), "weak": (1e-6, 1e-3), "strong": (4.0, 100.0)}


def _l2_normalize(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _plain_sequence(parts: Sequence[Tensor], weights: ops.DeltaWeights) -> tuple[Tensor, Tensor]:
    """Returns one sequence's output and final state. It rounds wherever transformers does."""
    (q, k, v, z, b, a), (conv, a_log, dt_bias, norm, _) = parts, weights
    dtype, group = v.dtype, v.shape[1] // k.shape[1]
    x = F.pad(torch.cat([t.flatten(1) for t in (q, k, v)], 1), (0, 0, conv.shape[-1], 0))
    convolved = (upcast(x).unfold(0, conv.shape[-1], 1)[1:] * upcast(conv[:, 0].to(dtype))).sum(-1)
    qkv = upcast(F.silu(convolved.to(dtype))).split([t.shape[1] * t.shape[2] for t in (q, k, v)], 1)
    q, k, v = (part.view(t.shape) for part, t in zip(qkv, (q, k, v), strict=True))
    q, k = (t.repeat_interleave(group, 1) for t in (_l2_normalize(q) * q.shape[-1] ** -0.5, _l2_normalize(k)))
    decays = (-upcast(a_log).exp() * F.softplus(upcast(a) + dt_bias)).exp()

    state, outputs = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]), [v[:0]]
    for query, key, value, beta, decay in zip(q, k, v, upcast(b.sigmoid()), decays, strict=True):
        state = state * decay[:, None, None]
        v_new = value - (state * key[..., None]).sum(1)
        state = state + key[..., None] * (beta[:, None] * v_new)[:, None]
        outputs.append((state * query[..., None]).sum(1)[None])
    o = upcast(torch.cat(outputs).to(dtype))
    normed = norm * (o * (o.square().mean(-1, keepdim=True) + EPS).rsqrt()).to(dtype)
    return (normed * F.silu(upcast(z))).to(dtype).flatten(1), state.detach()


def project(inputs: Tensors) -> Tensor:
    return torch.cat([inputs[name].flatten(1) for name in PARTS], 1)


def weights_of(inputs: Tensors) -> ops.DeltaWeights:
    return ops.DeltaWeights(**{name: inputs[name] for name in WEIGHTS}, eps=EPS)


def delta_case(
    device: torch.device,
    dtype: torch.dtype,
    lengths: list[int],
    heads: tuple[int, int] = (2, 4),
    head_dims: tuple[int, int] = (16, 8),
    *,
    taps: int = 4,
    decay: str = "usual",
    beta_scale: float = 1.0,
    save_states: bool = False,
    prefixes: Sequence[int] = (),
) -> Case:
    """`heads` and `head_dims` are (key, value) pairs. Each input part's gradient is checked separately."""
    boundaries = sharing(lengths, prefixes).to(device)
    tokens = boundaries.rows
    keys, values = zip(heads, head_dims, strict=True)

    def ours(**inputs: Tensor) -> Tensors:
        states: list[Tensor] = []
        y = ops.delta_rule(
            project(inputs),
            boundaries,
            weights_of(inputs),
            key_heads=heads[0],
            head_k_dim=head_dims[0],
            states=None if prefixes else states,
            save_states=save_states,
        )
        return {"y": y} if prefixes else {"y": y, "states": states[0]}

    def reference(**inputs: Tensor) -> Tensors:
        states: list[Tensor] = []

        def recur(*parts: Tensor) -> Tensor:
            samples = zip(*(part.split(lengths) for part in parts), strict=True)
            ys, finals = zip(
                *(_plain_sequence(sample, weights_of(inputs)) for sample in samples), strict=True
            )
            states.extend(finals)
            return torch.cat(ys)

        y = on_tokens(recur, boundaries, *(inputs[name] for name in PARTS))
        return {"y": y} if prefixes else {"y": y, "states": torch.stack(states)}

    min_rate, max_rate = torch.tensor(DECAYS[decay]).log()
    inputs = {
        "q": torch.randn(tokens, *keys),
        "k": torch.randn(tokens, *keys),
        "v": torch.randn(tokens, *values),
        "z": torch.randn(tokens, *values),
        "b": torch.randn(tokens, heads[1]) * beta_scale,
        "a": torch.randn(tokens, heads[1]),
        "conv": torch.randn(2 * heads[0] * head_dims[0] + heads[1] * head_dims[1], 1, taps) * taps**-0.5,
        "a_log": torch.linspace(min_rate, max_rate, heads[1]),
        "dt_bias": torch.randn(heads[1]) * 0.3 + 0.5,
        "norm": torch.randn(head_dims[1]) * 0.3 + 1.0,
    }
    return Case(ours, reference, {name: t.to(device, dtype) for name, t in inputs.items()}, WEIGHTS)


def delta_step_case(
    device: torch.device, dtype: torch.dtype, head_dims: tuple[int, int], taps: int = 4
) -> Case:
    """Three sequences continue from a prefix, one token at a time. The case has no gradient."""
    rows, length, prefix = 3, 12, 5
    whole = delta_case(device, dtype, [length] * rows, head_dims=head_dims, taps=taps)
    boundaries = ops.Boundaries.from_lengths([prefix] * rows).to(device)

    def conv_state_at(projected: Tensor, end: int) -> Tensor:
        return projected.view(rows, length, -1)[:, end - taps : end, : len(whole.inputs["conv"])].mT

    def bits(x: Tensor) -> Tensor:
        return x.float().contiguous().view(torch.int32)

    @torch.no_grad()
    def ours(**inputs: Tensor) -> Tensors:
        weights, projected = weights_of(inputs), project(inputs).view(rows, length, -1)
        conv_state, states = conv_state_at(projected, prefix).contiguous(), list[Tensor]()
        first = projected[:, :prefix].flatten(0, 1)
        start = ops.delta_rule(
            first, boundaries, weights, key_heads=2, head_k_dim=head_dims[0], states=states
        )
        steps = [
            ops.delta_step(token, weights, conv_state, states[0], key_heads=2, head_k_dim=head_dims[0])[
                :, None
            ]
            for token in projected.unbind(1)[prefix:]
        ]
        y = torch.cat([start.view(rows, prefix, -1), *steps], 1).flatten(0, 1)
        return {"y": y, "states": states[0], "conv_state": bits(conv_state)}

    @torch.no_grad()
    def reference(**inputs: Tensor) -> Tensors:
        return whole.plain(**inputs) | {"conv_state": bits(conv_state_at(project(inputs), length))}

    return Case(ours, reference, whole.inputs)
