"""The mixers of a text layer: what lies between its input projections and its output projection."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tigon import ops
from tigon.models.parallel_context import NO_PARALLELISM, ParallelContext
from tigon.models.passes import Pass
from tigon.models.patch.adapters import active_copy
from tigon.models.patch.caches import refusing_backward, rotated_keys
from tigon.models.patch.modules import weight_of
from tigon.models.patch.padding import call
from tigon.models.patch.transformers_compat import store_states
from tigon.models.projections import norm_of, project_all
from tigon.models.spec import Mixer, MixerKind
from tigon.ops.attention import attention_block
from tigon.ops.decoding import attention_step
from tigon.ops.delta import delta_block
from tigon.ops.gated_attention import gated_attention_block
from tigon.ops.layer import SavePolicy


def bind_mixer(mixer: Mixer, module: Any) -> ops.Block | None:
    """The mixer's block on a single rank, or None if its QK-norm has to be called."""
    if mixer.kind is MixerKind.DELTA_RULE:
        return delta_block(_delta_weights(module, NO_PARALLELISM), module.num_k_heads, module.head_k_dim)
    heads = module.config.num_attention_heads, module.config.num_key_value_heads
    if mixer.kind is MixerKind.GATED_ATTENTION:
        return gated_attention_block(*heads, _gated_rotation(module, None), module.scaling)
    rotation = _rotation(mixer, module, None)
    return rotation and attention_block(*heads, rotation, module.scaling, causal=True)


def _rotation(mixer: Mixer, attention: Any, table: Tensor | None) -> ops.Rotation | None:
    """RoPE with the QK-norm, or None if that cannot be fused."""
    if not mixer.qk_norm:
        return ops.Rotation(table)
    q_norm, k_norm = norm_of(attention.q_norm), norm_of(attention.k_norm)
    if q_norm and k_norm and q_norm.kind == k_norm.kind == "rms" and q_norm.eps == k_norm.eps:
        return ops.Rotation(table, q_norm.weight, k_norm.weight, q_norm.eps)
    return None


def _gated_rotation(attention: Any, table: Tensor | None) -> ops.Rotation:
    q_norm, k_norm = active_copy(attention.q_norm), active_copy(attention.k_norm)
    return ops.Rotation(table, weight_of(q_norm), weight_of(k_norm), q_norm.eps)


def _delta_weights(block: Any, parallel: ParallelContext) -> ops.DeltaWeights:
    norm = active_copy(block.norm)
    return ops.DeltaWeights(
        parallel.local_heads(weight_of(active_copy(block.conv1d)), _convolved_widths(block)),
        parallel.local_heads(weight_of(block, "A_log"), [block.num_v_heads]),
        parallel.local_heads(weight_of(block, "dt_bias"), [block.num_v_heads]),
        weight_of(norm),
        norm.variance_epsilon,
    )


def _convolved_widths(block: Any) -> list[int]:
    return [block.key_dim, block.key_dim, block.value_dim]


def project_to_local_heads(
    mixer: Mixer, module: Any, parallel: ParallelContext, inputs: Sequence[Any], x: Tensor
) -> Tensor:
    """The concatenated outputs of the mixer's input projections, for a tensor-parallel rank's heads."""
    if mixer.kind is not MixerKind.DELTA_RULE:
        return project_all(x, inputs)
    # One matrix holds q, k and v, so a rank's run of its rows is not a set of heads.
    wait_for_qkv = parallel.columns_to_heads(project_all(x, inputs[:1]), _convolved_widths(module))
    gates = project_all(x, inputs[1:])
    return torch.cat([wait_for_qkv(), gates], 1)


def _on_local_heads(
    attend: Callable[..., Tensor], mixer: Mixer, attention: Any, current: Pass, saves: SavePolicy, qkv: Tensor
) -> Tensor:
    heads, kv_heads = attention.config.num_attention_heads, attention.config.num_key_value_heads

    def local(qkv: Tensor, heads: int, kv_heads: int) -> Tensor:
        """Attention may run in several calls, whose results then queue up in the memo."""
        if (queue := saves.memo) is None:
            return attend(mixer, attention, current, saves, qkv, heads, kv_heads)
        memo = [] if saves.needs_output else [queue.pop(0) for _ in queue[:2]]
        mixed = attend(mixer, attention, current, saves._replace(memo=memo), qkv, heads, kv_heads)
        queue += memo if saves.needs_output else []
        return mixed

    return current.context.parallel.attend(local, qkv, heads, kv_heads, attention.head_dim)


def _attend(
    mixer: Mixer, attention: Any, current: Pass, saves: SavePolicy, qkv: Tensor, heads: int, kv_heads: int
) -> Tensor:
    size = attention.head_dim
    widths = [heads * size, kv_heads * size, kv_heads * size]
    if (rotation := _rotation(mixer, attention, current.rotary_table)) is None:
        q, k, v = (part.unflatten(1, (-1, size)) for part in qkv.split(widths, 1))
        q, k = call(attention.q_norm, q), call(attention.k_norm, k)
        qkv, rotation = torch.cat([q, k, v], 1).flatten(1).to(qkv.dtype), ops.Rotation(current.rotary_table)
    if current.context.decode_cache:
        cached = current.context.decode_cache.cached(attention.layer_idx)
        return attention_step(
            qkv, cached, heads=heads, kv_heads=kv_heads, rotation=rotation, scale=attention.scaling
        )
    if _needs_cache_gradients(current):
        fused_norm = None if rotation.k_norm is None else attention.k_norm
        _cache_keys(
            attention, current, _differentiable_keys(attention, current, qkv, widths[1], fused_norm), qkv
        )
    elif current.fills_cache:
        keys = ops.rotate(qkv, rotation, heads=heads, kv_heads=kv_heads)[:, widths[0] :]
        _cache_keys(attention, current, keys, qkv)
    return ops.attention(
        qkv,
        current.batch.boundaries,
        heads=heads,
        kv_heads=kv_heads,
        causal=True,
        rotation=rotation,
        scale=attention.scaling,
        memo=saves.memo,
    )


def _attend_gated(
    mixer: Mixer, attention: Any, current: Pass, saves: SavePolicy, qkv: Tensor, heads: int, kv_heads: int
) -> Tensor:
    shape: dict[str, Any] = {
        "heads": heads,
        "kv_heads": kv_heads,
        "rotation": _gated_rotation(attention, current.rotary_table),
        "scale": attention.scaling,
    }
    if current.context.decode_cache:
        return attention_step(
            qkv, current.context.decode_cache.cached(attention.layer_idx), is_gated=True, **shape
        )
    keys: list[Tensor] | None = [] if current.fills_cache else None
    mixed = ops.gated_attention(qkv, current.batch.boundaries, memo=saves.memo, keys=keys, **shape)
    if _needs_cache_gradients(current):
        width, k_norm = kv_heads * attention.head_dim, active_copy(attention.k_norm)
        keys = [_differentiable_keys(attention, current, qkv, width, k_norm)]
    if keys:
        _cache_keys(attention, current, keys[0], qkv)
    return mixed


def _delta_rule(mixer: Mixer, block: Any, current: Pass, saves: SavePolicy, projected: Tensor) -> Tensor:
    parallel = current.context.parallel
    weights = _delta_weights(block, parallel)
    if current.context.decode_cache:
        running = current.context.decode_cache.running_states(block.layer_idx)
        return ops.delta_step(
            projected, weights, *running, key_heads=block.num_k_heads, head_k_dim=block.head_k_dim
        )
    states: list[Tensor] = []
    recur = partial(
        ops.delta_rule,
        boundaries=current.batch.boundaries,
        weights=weights,
        key_heads=block.num_k_heads // parallel.size,
        head_k_dim=block.head_k_dim,
        states=states if current.fills_cache else None,
        save_states=saves.states,
    )
    widths = [*_convolved_widths(block), block.value_dim, block.num_v_heads, block.num_v_heads]
    mixed = parallel.on_local_heads(recur, projected, widths)
    if _needs_cache_gradients(current):
        states = [refusing_backward(states[0], mixed)]
    if current.fills_cache:
        _cache_states(block, current, projected[:, : block.conv_dim], states[0])
    return mixed


def _differentiable_keys(attention: Any, current: Pass, qkv: Tensor, width: int, k_norm: Any) -> Tensor:
    """The keys for a cache through which a later call may send gradients back."""
    assert current.rotary_table is not None
    keys = qkv[:, -2 * width : -width].unflatten(1, (-1, attention.head_dim))
    return (
        rotated_keys(keys if k_norm is None else k_norm(keys), current.rotary_table).flatten(1).to(qkv.dtype)
    )


def _needs_cache_gradients(current: Pass) -> bool:
    return current.cache is not None and torch.is_grad_enabled()


def _cache_keys(attention: Any, current: Pass, keys: Tensor, qkv: Tensor) -> None:
    values = qkv[:, -keys.shape[1] :]
    if current.context.prefill:
        current.context.prefill.store_keys(attention.layer_idx, keys, values)
    elif current.cache is not None:
        keys, values = (
            current.padding.restore(part).unflatten(2, (-1, attention.head_dim)).transpose(1, 2)
            for part in (keys, values)
        )
        current.cache.update(keys, values, attention.layer_idx)


def _cache_states(block: Any, current: Pass, inputs: Tensor, states: Tensor) -> None:
    """Caches the convolution's last inputs and the recurrent state of each row. An empty row gets zeros."""
    starts, (rows, width) = current.batch.boundaries.cu_seqlens, current.padding.shape
    last = starts[1:, None] + torch.arange(-block.conv_kernel_size, 0, device=starts.device)
    tails = (inputs[last.clamp_min(0)] * (last >= starts[:-1, None])[..., None]).mT
    if current.context.prefill:
        current.context.prefill.store_states(block.layer_idx, tails, states)
        return
    assert current.cache is not None
    row_ids = torch.arange(rows, device=starts.device)[:, None].expand(rows, width)
    row_of_sample = current.padding.pick(row_ids)[starts[:-1]]
    tails, states = (
        each.new_zeros(rows, *each.shape[1:]).index_copy_(0, row_of_sample, each) for each in (tails, states)
    )
    store_states(current.cache, block.layer_idx, tails, states, width)


# Each takes the mixer's declaration and module, and the concatenated outputs of its input projections.
MIXERS: dict[MixerKind, Callable[[Mixer, Any, Pass, SavePolicy, Tensor], Tensor]] = {
    MixerKind.ATTENTION: partial(_on_local_heads, _attend),
    MixerKind.GATED_ATTENTION: partial(_on_local_heads, _attend_gated),
    MixerKind.DELTA_RULE: _delta_rule,
}
