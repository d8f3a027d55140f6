"""The forward pass of a text layer and of its experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from tigon import ops
from tigon.models.adapters import active_copy, experts_of
from tigon.models.families import GATED_ACTIVATIONS
from tigon.models.holding import Keeping
from tigon.models.modules import is_fusable, require_no_hooks, weight_of
from tigon.models.parts import (
    add_normalize,
    feed_forward,
    norm_of,
    normalize,
    normalize_project,
    project,
    project_all,
)
from tigon.models.passes import Pass


def text_layer(
    self: Any, hidden_states: Tensor, *stock: Any, tigon_pass: Pass | None = None, **named: Any
) -> Any:
    """Returns the stream, and the router's logits and load if needed, since checkpointing must see those."""
    if tigon_pass is None:
        return type(self).forward(self, hidden_states, *stock, **named)
    require_no_hooks(self, "self_attn", "mlp")
    return tigon_pass.holding.run(self, partial(_text_layer, self, tigon_pass), hidden_states)


def expert_bank(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **options: Any
) -> Tensor:
    gate_up, down = weight_of(self, "gate_up_proj"), weight_of(self, "down_proj")
    return ops.experts(hidden_states, top_k_index.int(), top_k_weights.float(), gate_up, down, **options)


def _text_layer(self: Any, current: Pass, hidden: Tensor, keeping: Keeping) -> Any:
    attention, mlp, peers = self.self_attn, self.mlp, current.peers
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    if peers.ways == 1:
        qkv, stream = normalize_project(hidden, self.input_layernorm, projections)
    else:
        qkv, stream = project_all(peers.gather(normalize(hidden, self.input_layernorm)), projections), hidden
    config = attention.config
    mixed = peers.attend(
        partial(_attend, attention, current, keeping),
        qkv,
        config.num_attention_heads,
        config.num_key_value_heads,
    )
    del qkv
    kind, norm = GATED_ACTIVATIONS[config.hidden_act], self.post_attention_layernorm
    if peers.ways == 1 and not hasattr(mlp, "experts"):
        stream = project(mixed, attention.o_proj, residual=stream)
        return feed_forward(stream, norm, (mlp.gate_proj, mlp.up_proj), kind, mlp.down_proj, keeping.mlp)
    normed, stream = add_normalize(stream, peers.scatter(project(mixed, attention.o_proj)), norm)
    if hasattr(mlp, "experts"):
        return _mixture(mlp, normed, stream, current, keeping)
    wide = project_all(peers.gather(normed), (mlp.gate_proj, mlp.up_proj))
    return stream + peers.scatter(project(wide, mlp.down_proj, before=kind))


def _attend(
    attention: Any, current: Pass, keeping: Keeping, qkv: Tensor, heads: int, kv_heads: int
) -> Tensor:
    size = attention.head_dim
    widths = [heads * size, kv_heads * size, kv_heads * size]
    rotation = ops.Rotation(current.rotary_table)
    if hasattr(attention, "q_norm"):
        q_norm, k_norm = norm_of(attention.q_norm), norm_of(attention.k_norm)
        if q_norm is not None and k_norm is not None:
            rotation = ops.Rotation(current.rotary_table, q_norm.weight, k_norm.weight, q_norm.eps)
        else:
            q, k, v = (part.unflatten(1, (-1, size)) for part in qkv.split(widths, 1))
            qkv = torch.cat([attention.q_norm(q), attention.k_norm(k), v], 1).flatten(1).to(qkv.dtype)
    if current.cache is not None:
        keys = ops.rotate(qkv, rotation, heads=heads, kv_heads=kv_heads)[:, widths[0] :]
        keys, values = (
            current.padding.restore(part).view(*current.padding.shape, kv_heads, size).transpose(1, 2)
            for part in (keys, qkv[:, -widths[2] :])
        )
        current.cache.update(keys, values, attention.layer_idx)
    return ops.attention(
        qkv,
        current.batch.boundaries,
        heads=heads,
        kv_heads=kv_heads,
        causal=True,
        rotation=rotation,
        scale=attention.scaling,
        memo=keeping.attention_memo,
    )


def _mixture(mlp: Any, normed: Tensor, stream: Tensor, current: Pass, keeping: Keeping) -> Any:
    router = active_copy(mlp.gate)
    logits = ops.linear(normed, [ops.Segment(weight_of(router))]) if is_fusable(router) else router(normed)[0]
    # Qwen3-VL-MoE's router has no such switch, and always normalises.
    stock = next(part for part in router.modules() if hasattr(part, "top_k"))
    top_k, rescales = stock.top_k, getattr(stock, "norm_topk_prob", True)
    chosen, weights, load = ops.route(
        logits, top_k, normalize=rescales, live=current.batch.live, needs_load=current.needs_load
    )
    if (experts := experts_of(mlp.experts)) is not None:
        options = {"residual": stream, "adapters": experts.adapters, "keep": keeping.mlp}
        stream = experts.bank(normed, chosen, weights, mixing=current.peers.mixing, **options)
    else:
        stream = stream + mlp.experts(normed, chosen.clamp_min(0).long(), weights.to(normed.dtype))
    return (stream, logits, load) if current.needs_load else stream
