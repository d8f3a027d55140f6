"""Test cases for RoPE and attention: random inputs, the call to Tigon and the plain PyTorch reference."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tigon import ops
from tigon.reference import plain
from tigon.reference.cases.forests import on_tokens, sharing
from tigon.reference.compare import Case, Tensors
from tigon.reference.inputs import EPS, normal


def rope_settings(
    device: torch.device, kind: str, tokens: int, head_dim: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the positions, the frequencies and each frequency's axis."""
    half = head_dim // 2
    if kind == "vision":
        frequencies = (1e4 ** -(torch.arange(0, half, 2) / half)).repeat(2)
        positions, axis = torch.randint(200, (2, tokens)), torch.arange(half) // (half // 2)
    else:
        frequencies = 5e6 ** -(torch.arange(half) / half)
        positions, axis = torch.randint(30_000, (3, tokens)), torch.arange(half) % 3
        axis[half * 15 // 16 :] = 0
    return positions.int().to(device), frequencies.to(device), axis.int().to(device)


def rotation_case(device: torch.device, dtype: torch.dtype, head_dim: int, *, norms: bool) -> Case:
    """Builds a case for `ops.rotate`, which has no gradient."""
    settings = rope_settings(device, "text", 129, head_dim)
    inputs = {"qkv": normal(device, dtype, 129, 5, head_dim)}
    q_norm, k_norm = normal(device, dtype, 2, head_dim, scale=0.3, mean=1.0) if norms else (None, None)

    def ours(qkv: Tensor) -> Tensors:
        rotation = ops.Rotation(ops.rotary_table(*settings), q_norm, k_norm, EPS)
        return {"qk": ops.rotate(qkv.flatten(1), rotation, heads=3, kv_heads=1)}

    def reference(qkv: Tensor) -> Tensors:
        angle = plain.angles(*settings)
        parts = plain.rotate(qkv[:, :3], angle, q_norm, EPS), plain.rotate(qkv[:, 3:4], angle, k_norm, EPS)
        return {"qk": torch.cat(parts, 1).flatten(1).detach()}

    return Case(ours, reference, inputs)


def attention_case(
    device: torch.device,
    dtype: torch.dtype,
    lengths: list[int],
    heads: int,
    kv_heads: int,
    head_dim: int,
    *,
    causal: bool = True,
    rope: str | None = None,
    norms: bool = False,
    scale: float | None = None,
    prefixes: Sequence[int] = (),
) -> Case:
    boundaries = sharing(lengths, prefixes).to(device)
    tokens = boundaries.rows
    settings = rope_settings(device, rope, tokens, head_dim) if rope else None

    def ours(
        q: Tensor, k: Tensor, v: Tensor, q_norm: Tensor | None = None, k_norm: Tensor | None = None
    ) -> Tensors:
        rotation = settings and ops.Rotation(ops.rotary_table(*settings), q_norm, k_norm, EPS)
        qkv = torch.cat([q, k, v], 1).flatten(1)
        out = ops.attention(
            qkv, boundaries, heads=heads, kv_heads=kv_heads, causal=causal, rotation=rotation, scale=scale
        )
        return {"out": out}

    def reference(
        q: Tensor, k: Tensor, v: Tensor, q_norm: Tensor | None = None, k_norm: Tensor | None = None
    ) -> Tensors:
        if settings:
            angle = plain.angles(*settings)
            q, k = plain.rotate(q, angle, q_norm, EPS), plain.rotate(k, angle, k_norm, EPS)
        attend = partial(plain.attention, lengths=lengths, causal=causal, scale=scale or head_dim**-0.5)
        return {"out": on_tokens(attend, boundaries, q, k, v.to(q.dtype))}

    counts = {"q": heads, "k": kv_heads, "v": kv_heads}
    inputs = {name: normal(device, dtype, tokens, count, head_dim) for name, count in counts.items()}
    names = ("q_norm", "k_norm") if norms else ()
    parameters = {name: normal(device, dtype, head_dim, scale=0.3, mean=1.0) for name in names}
    return Case(ours, reference, inputs | parameters, names)


def gated_attention_case(
    device: torch.device,
    dtype: torch.dtype,
    lengths: list[int],
    heads: int,
    kv_heads: int,
    head_dim: int,
    rotary_dim: int,
) -> Case:
    tokens, boundaries = sum(lengths), ops.Boundaries.from_lengths(lengths).to(device)
    settings = rope_settings(device, "text", tokens, rotary_dim)

    def ours(q: Tensor, gate: Tensor, k: Tensor, v: Tensor, q_norm: Tensor, k_norm: Tensor) -> Tensors:
        rotation = ops.Rotation(ops.rotary_table(*settings), q_norm, k_norm, EPS)
        qkv = torch.cat([torch.cat([q, gate], 2).flatten(1), k.flatten(1), v.flatten(1)], 1)
        options = {"heads": heads, "kv_heads": kv_heads, "rotation": rotation, "scale": head_dim**-0.5}
        return {"out": ops.gated_attention(qkv, boundaries, **options)}

    def reference(q: Tensor, gate: Tensor, k: Tensor, v: Tensor, q_norm: Tensor, k_norm: Tensor) -> Tensors:
        angle = plain.angles(*settings)
        q, k = (plain.rms_norm_from_one(x, weight, EPS) for x, weight in ((q, q_norm), (k, k_norm)))
        q, k = (torch.cat([plain.rotate(x[..., :rotary_dim], angle), x[..., rotary_dim:]], 2) for x in (q, k))
        return {"out": plain.attention(q, k, v, lengths, True, head_dim**-0.5) * gate.flatten(1).sigmoid()}

    counts = {"q": heads, "gate": heads, "k": kv_heads, "v": kv_heads}
    inputs = {name: normal(device, dtype, tokens, count, head_dim) for name, count in counts.items()}
    parameters = {name: normal(device, dtype, head_dim, scale=0.3) for name in ("q_norm", "k_norm")}
    return Case(ours, reference, inputs | parameters, tuple(parameters))


def flash_attention(q: Tensor, k: Tensor, v: Tensor, lengths: list[int], causal: bool) -> Tensors:
    attend = partial(F.scaled_dot_product_attention, is_causal=causal, enable_gqa=True)
    samples = zip(
        *(t.transpose(0, 1)[None].split([n for n in lengths if n], 2) for t in (q, k, v)), strict=True
    )
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return {"out": torch.cat([attend(*sample)[0] for sample in samples], 1).transpose(0, 1).flatten(1)}


def long_attention_case(
    device: torch.device,
    dtype: torch.dtype,
    lengths: list[int],
    head_dim: int,
    *,
    causal: bool,
    prefixes: Sequence[int] = (),
) -> Case:
    case = attention_case(device, dtype, lengths, 8, 2, head_dim, causal=causal, prefixes=prefixes)
    boundaries = sharing(lengths, prefixes).to(device)

    # In 16 bits the baseline is the FlashAttention kernel that stock transformers runs. Like ours, it
    # computes rowsum(out * grad_out) from the rounded output, which is visible in rows of two or three keys.
    def flash(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return flash_attention(q, k, v, lengths, causal)["out"]

    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensors:
        if q.dtype != dtype:
            return case.plain(q, k, v)
        return {"out": on_tokens(flash, boundaries, q, k, v)}

    return replace(case, plain=reference)
