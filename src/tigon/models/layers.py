"""The forward pass of a text layer and of its experts."""

from functools import partial
from typing import Any

from torch import Tensor

from tigon import ops
from tigon.models.adapters import BANKS, active_copy, experts_of, segment_of
from tigon.models.balance import balanced
from tigon.models.families import GATED_ACTIVATIONS
from tigon.models.fp8 import fp8_of
from tigon.models.holding import Keeping
from tigon.models.marks import MIXER_PARTS, feed_forward_part, marked
from tigon.models.mixers import Mixer
from tigon.models.modules import is_fusable, require_no_hooks, weight_of
from tigon.models.parts import (
    add_normalize,
    feed_forward,
    normalize,
    normalize_project,
    project,
    project_all,
)
from tigon.models.passes import Pass
from tigon.models.releases import router_logits
from tigon.ops.decoding import Serve, experts_step
from tigon.ops.experts import Choices
from tigon.ops.linear import Activation


def text_layer(
    self: Any, hidden_states: Tensor, *stock: Any, mixer: Mixer, tigon_pass: Pass | None = None, **named: Any
) -> Any:
    """Returns the stream, and the router's logits and load if needed, since checkpointing must see those."""
    if tigon_pass is None:
        return type(self).forward(self, hidden_states, *stock, **named)
    require_no_hooks(self, mixer.block, "mlp")
    return tigon_pass.holding.run(self, partial(_text_layer, self, mixer, tigon_pass), hidden_states)


def expert_bank(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **options: Any
) -> Tensor:
    gate_up, down = weight_of(self, "gate_up_proj"), weight_of(self, "down_proj")
    choices = top_k_index.int(), top_k_weights.float()
    return ops.experts(hidden_states, *choices, gate_up, down, fp8=fp8_of(self), **options)


def _text_layer(self: Any, mixer: Mixer, current: Pass, hidden: Tensor, keeping: Keeping) -> Any:
    block, mlp, peers = getattr(self, mixer.block), self.mlp, current.peers
    inputs, output = [getattr(block, name) for name in mixer.inputs], getattr(block, mixer.output)
    norm, is_dense = self.post_attention_layernorm, not hasattr(mlp, "experts")
    is_split, is_whole_mlp = mixer.is_split and peers.ways > 1, peers.ways == 1 and is_dense
    with marked(MIXER_PARTS[mixer.block]):
        if is_split:
            stream = hidden
            projected = project_all(peers.gather(normalize(hidden, self.input_layernorm)), inputs)
        else:
            projected, stream = normalize_project(hidden, self.input_layernorm, inputs)
        mixed = mixer.mix(block, current, keeping, projected)
        del projected
        update = project(mixed, output, residual=stream if is_whole_mlp else None)
    with marked(feed_forward_part(mlp)):
        if is_whole_mlp:
            up = (mlp.gate_proj, mlp.up_proj)
            return feed_forward(update, norm, up, _kind(mlp), mlp.down_proj, keeping.mlp)
        normed, stream = add_normalize(stream, peers.scatter(update) if is_split else update, norm)
        if not is_dense:
            return _mixture(mlp, block.layer_idx, normed, stream, current, keeping)
        wide = project_all(peers.gather(normed), (mlp.gate_proj, mlp.up_proj))
        return stream + peers.scatter(project(wide, mlp.down_proj, before=_kind(mlp)))


def _kind(mlp: Any) -> Activation:
    return GATED_ACTIVATIONS[mlp.config.hidden_act]


def _add_shared_expert(mlp: Any, normed: Tensor, stream: Tensor) -> Tensor:
    require_no_hooks(mlp, "shared_expert")
    expert, gates = mlp.shared_expert, project(normed, mlp.shared_expert_gate).float().sigmoid()
    wide = project_all(normed, (expert.gate_proj, expert.up_proj))
    # Where the last projection is linear, the gate can come before it, on narrower rows.
    if (down := segment_of(expert.down_proj)) is not None and down.bias is None:
        return ops.linear(ops.activation(wide, _kind(expert), gates), [down], residual=stream)
    return stream + (gates * project(wide, expert.down_proj, before=_kind(expert))).to(stream.dtype)


def _mixture(mlp: Any, index: int, normed: Tensor, stream: Tensor, current: Pass, keeping: Keeping) -> Any:
    router = active_copy(mlp.gate)
    logits = (
        ops.linear(normed, [ops.Segment(weight_of(router))])
        if is_fusable(router)
        else router_logits(router, normed)
    )
    logits = balanced(mlp, logits, current.peers.first_row)
    # Qwen3-VL-MoE's router has no such switch, and always normalises.
    stock = next(part for part in router.modules() if hasattr(part, "top_k"))
    top_k, rescales = stock.top_k, getattr(stock, "norm_topk_prob", True)
    batch = current.batch
    replayed = None if batch.routes is None else batch.routes[:, index].int()
    chosen, weights, load = ops.route(
        logits, top_k, normalize=rescales, live=batch.live, needs_load=current.needs_load, replayed=replayed
    )
    if current.routes is not None:
        current.routes[index] = chosen
    if hasattr(mlp, "shared_expert"):
        stream = _add_shared_expert(mlp, normed, stream)
    if (experts := experts_of(mlp.experts)) is not None and current.pasts:
        gate_up, down = (weight_of(experts.bank, name) for name in BANKS)
        serve: Serve = partial(experts_step, gate_up, down, experts.adapters, logits.shape[1])
        stream = current.peers.pooled(serve)(normed, Choices(chosen, weights), stream)
    elif experts is not None:
        options = {"residual": stream, "adapters": experts.adapters, "keep": keeping.mlp}
        stream = experts.bank(normed, chosen, weights, mixing=current.peers.mixing, **options)
    else:
        stream = stream + mlp.experts(normed, chosen.clamp_min(0).long(), weights.to(normed.dtype))
    return (stream, logits, load) if current.needs_load else stream
