"""The operators in plain PyTorch. They round where stock transformers does, and not at all in fp64."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from tigon.ops import Adapter, Segment
from tigon.ops.fp8.state import Fp8State
from tigon.reference.plain_fp8 import fp8_linear
from tigon.reference.plain_mxfp8 import mxfp8_linear


def upcast(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def gemm(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if x.is_cuda:
        return F.linear(x, weight, bias)
    # This rounds as a 16-bit GEMM does, which most CPUs would run a hundred times slower.
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else x.dtype
    with torch.autocast("cpu", enabled=False):
        return F.linear(*(upcast(t.to(dtype)) for t in (x, weight, bias) if t is not None)).to(dtype)


def adapted(x: Tensor, weight: Tensor, bias: Tensor | None = None, adapter: Adapter | None = None) -> Tensor:
    return _with_adapter(gemm(x, weight, bias), x, adapter)


def _with_adapter(y: Tensor, x: Tensor, adapter: Adapter | None) -> Tensor:
    return y if adapter is None else y + gemm(gemm(x, adapter.a), adapter.b) * adapter.scale


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows = upcast(x)
    return weight * (rows * torch.rsqrt(rows.square().mean(-1, keepdim=True) + eps)).to(x.dtype)


def rms_norm_from_one(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return rms_norm(upcast(x), 1 + upcast(weight), eps).to(x.dtype)


def norm(x: Tensor, weight: Tensor, eps: float, centered: bool = False, bias: Tensor | None = None) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps) if centered else rms_norm(x, weight, eps)


def activation(x: Tensor, kind: str) -> Tensor:
    if kind == "none":
        return x
    if kind in ("gelu_tanh", "gelu_erf"):
        return F.gelu(x, approximate="tanh" if kind == "gelu_tanh" else "none")
    gate, up = x.chunk(2, -1)
    return (F.silu(gate) if kind == "swiglu" else F.gelu(gate, approximate="tanh")) * up


def linear(
    x: Tensor, segments: Sequence[Segment], before: str = "none", residual: Tensor | None = None
) -> Tensor:
    x = activation(x, before)
    if fp8 := segments[0].fp8:
        rounded_linear = mxfp8_linear if fp8.recipe == "mxfp8" else fp8_linear
        parts = rounded_linear(x, torch.cat([each.weight for each in segments]))
        widths = [len(each.weight) for each in segments]
        y = torch.cat(
            [_with_bias_and_adapter(*pair, x) for pair in zip(segments, parts.split(widths, 1), strict=True)],
            -1,
        )
    else:
        y = torch.cat([adapted(x, each.weight, each.bias, each.adapter) for each in segments], -1)
    return y if residual is None else residual + y


def _with_bias_and_adapter(segment: Segment, y: Tensor, x: Tensor) -> Tensor:
    y = y if segment.bias is None else y + segment.bias
    return _with_adapter(y, x, segment.adapter)


def angles(positions: Tensor, frequencies: Tensor, axis: Tensor) -> Tensor:
    """Returns the rotary angles, which are fp32 in every precision, as in stock transformers."""
    return positions[axis.long()].T.float() * frequencies


def rotate(x: Tensor, angle: Tensor, weight: Tensor | None = None, eps: float = 0.0) -> Tensor:
    """Applies RoPE to x [tokens, heads, size], after RMSNorm if there is a weight."""
    if weight is not None:
        x = rms_norm(x, weight, eps)
    cos, sin = (f(angle.double()).to(x.dtype)[:, None] for f in (torch.cos, torch.sin))
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def attention(q: Tensor, k: Tensor, v: Tensor, lengths: list[int], causal: bool, scale: float) -> Tensor:
    """Attends within one sample at a time. q, k and v are [tokens, heads, size]."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    outputs = []
    for queries, keys, values in zip(*(t.transpose(0, 1).split(lengths, 1) for t in (q, k, v)), strict=True):
        scores = (upcast(queries) @ upcast(keys).mT).to(q.dtype) * scale
        if causal:
            scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
        probabilities = upcast(scores).softmax(-1).to(q.dtype)
        outputs.append((upcast(probabilities) @ upcast(values)).to(q.dtype))
    return torch.cat(outputs, 1).transpose(0, 1).flatten(1)


def gather_rows(
    table: Tensor, index: Tensor, weights: Tensor | None = None, base: Tensor | None = None
) -> Tensor:
    index = index if index.dim() == 2 else index[:, None]
    factors = index >= 0 if weights is None else (index >= 0) * weights
    rows = (upcast(table)[index.clamp(min=0).long()] * factors[..., None]).sum(1)
    return rows.to(table.dtype) if base is None else base + rows.to(base.dtype)


def route(logits: Tensor, top_k: int, normalize: bool, valid: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the chosen experts, their weights, and the load."""
    is_valid = torch.arange(len(logits), device=logits.device)[:, None] < valid
    p = upcast(logits).softmax(-1)
    chosen = logits.sort(dim=-1, descending=True, stable=True).indices[:, :top_k]
    weights = p.gather(1, chosen)
    if normalize:
        weights = weights / weights.sum(-1, keepdim=True)
    load = torch.stack([torch.zeros_like(p).scatter(1, chosen, 1.0), p]) * is_valid
    return chosen.where(is_valid, -1).int(), weights * is_valid, load.sum(1)


def experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    residual: Tensor | None = None,
    first_expert: int = 0,
    adapters: Sequence[Adapter | None] = (None, None),
    fp8: Fp8State | None = None,
) -> Tensor:
    def expert_adapter(adapter: Adapter | None, index: int) -> Adapter | None:
        count = len(down)
        return adapter and adapter._replace(a=adapter.a.chunk(count)[index], b=adapter.b[:, index::count])

    y = torch.zeros_like(x)
    for expert, (gate_up_weight, down_weight) in enumerate(zip(gate_up, down, strict=True), first_expert):
        tokens, choices = torch.where(chosen == expert)
        gate_up_lora, down_lora = (expert_adapter(adapter, expert - first_expert) for adapter in adapters)
        inner = activation(linear(x[tokens], [Segment(gate_up_weight, None, gate_up_lora, fp8)]), "swiglu")
        scales, down_segments = weights[tokens, choices, None], [Segment(down_weight, None, down_lora, fp8)]
        # In FP8 it matters that the routing weight comes before the rounding.
        out = (
            linear((inner * scales).to(x.dtype), down_segments)
            if fp8
            else linear(inner, down_segments) * scales
        )
        y = y.index_add(0, tokens, out.to(y.dtype))
    return y if residual is None else residual + y


def cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    token_weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    adapter: Adapter | None = None,
) -> Tensor:
    logits = upcast(adapted(hidden, weight, None, adapter))
    losses = F.cross_entropy(logits, labels, reduction="none", label_smoothing=label_smoothing)
    return (losses if token_weights is None else losses * token_weights).sum()


def log_probs(hidden: Tensor, weight: Tensor, labels: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
    """Returns the labelled rows' log-probabilities and entropies."""
    labelled = labels >= 0
    logs = (upcast(gemm(hidden[labelled], weight)) / temperature).log_softmax(-1)
    return logs.gather(1, labels[labelled, None])[:, 0], -(logs.exp() * logs).sum(-1)
