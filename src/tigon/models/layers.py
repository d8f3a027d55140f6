"""The forward pass of a text layer and of its experts."""

from functools import partial
from typing import Any

from torch import Tensor
from transformers.integrations import moe

from tigon import ops
from tigon.errors import TigonError
from tigon.models.balance import balanced
from tigon.models.fp8 import fp8_of
from tigon.models.mixers import Mixer
from tigon.models.parts import (
    activate_project,
    add_normalize,
    feed_forward,
    normalize,
    normalize_project,
    project,
    project_all,
)
from tigon.models.passes import Pass
from tigon.models.patch.activations import experts_obstacle, fused_activation
from tigon.models.patch.adapters import BANKS, active_copy, experts_of, is_lora, segment_of, unwrapped
from tigon.models.patch.guards import check_text_layer, require_no_arguments
from tigon.models.patch.modules import (
    has_own_hooks,
    is_fusable,
    is_stock_function,
    is_wrapped_since,
    packages_of,
    weight_of,
)
from tigon.models.patch.padding import calling_with
from tigon.models.patch.transformers_compat import call_router, stock_names
from tigon.models.patch.wrappers import unwrapped_block
from tigon.models.recompute import SavePolicy
from tigon.models.trace_ranges import MIXER_PARTS, feed_forward_part, marked
from tigon.ops.decoding import Serve, experts_step
from tigon.ops.experts import Choices


def text_layer(
    self: Any, hidden_states: Tensor, *stock: Any, mixer: Mixer, tigon_pass: Pass | None = None, **named: Any
) -> Any:
    """Returns the stream, and the router's logits and load if needed, since checkpointing must see those."""
    if tigon_pass is None:
        return type(self).forward(self, hidden_states, *stock, **named)
    if not tigon_pass.from_stock_call:
        return tigon_pass.holding.run(self, partial(_text_layer, self, mixer, tigon_pass), hidden_states)
    require_no_arguments(self, stock, named)
    check_text_layer(self, mixer.block)
    return tigon_pass.holding.run(self, partial(_in_stock_call, self, mixer, tigon_pass), hidden_states)


def _in_stock_call(self: Any, mixer: Mixer, current: Pass, hidden: Tensor, keeping: SavePolicy) -> Any:
    """A layer that has a hook or a wrapper is given [rows, tokens, width], and returns the same."""
    padding = current.padding
    with calling_with(padding):
        if hidden.dim() == 2:
            return _text_layer(self, mixer, current, hidden, keeping)
        result = _text_layer(self, mixer, current, padding.remove(hidden), keeping)
    stream, *routing = result if isinstance(result, tuple) else (result,)
    # FSDP2 loses its hook on a view that is changed in place, as a user's hook may change this.
    stream = padding.restore(stream).clone()
    return (stream, *routing) if routing else stream


def expert_bank(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **options: Any
) -> Tensor:
    if not options and not _computes_swiglu(self):
        return type(self).forward(self, hidden_states, top_k_index, top_k_weights)  # type: ignore[no-any-return]
    gate_up, down = weight_of(self, "gate_up_proj"), weight_of(self, "down_proj")
    choices = top_k_index.int(), top_k_weights.float()
    return ops.experts(hidden_states, *choices, gate_up, down, fp8=fp8_of(self), **options)


def _computes_swiglu(bank: Any) -> bool:
    """Whether transformers' own forward pass of these experts would compute what the kernels do."""
    implementation = moe.ALL_EXPERTS_FUNCTIONS.get(bank.config._experts_implementation)
    return (
        experts_obstacle(bank) is None
        and is_stock_function(type(bank).forward)
        and (
            implementation is None
            or all(each.startswith(("transformers.", "tigon.")) for each in packages_of(implementation))
        )
    )


def _text_layer(self: Any, mixer: Mixer, current: Pass, hidden: Tensor, keeping: SavePolicy) -> Any:
    block, mlp, peers = getattr(self, mixer.block), self.mlp, current.peers
    inputs, output = [getattr(block, name) for name in mixer.inputs], getattr(block, mixer.output)
    norm, is_dense = self.post_attention_layernorm, not hasattr(mlp, "experts")
    is_split, is_whole_mlp = mixer.is_split and peers.tp_size > 1, peers.tp_size == 1 and is_dense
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
            return feed_forward(update, norm, up, mlp.act_fn, mlp.down_proj, keeping.mlp)
        normed, stream = add_normalize(stream, peers.scatter(update) if is_split else update, norm)
        if not is_dense and current.from_stock_call:
            with calling_with(None):  # transformers flattens the rows for the router and the experts too.
                return _mixture(mlp, block.layer_idx, normed, stream, current, keeping)
        if not is_dense:
            return _mixture(mlp, block.layer_idx, normed, stream, current, keeping)
        wide = project_all(peers.gather(normed), (mlp.gate_proj, mlp.up_proj))
        return stream + peers.scatter(activate_project(wide, mlp.act_fn, mlp.down_proj, is_gated=True))


def _add_shared_expert(mlp: Any, normed: Tensor, stream: Tensor) -> Tensor:
    expert, gates = mlp.shared_expert, project(normed, mlp.shared_expert_gate).float().sigmoid()
    wide = project_all(normed, (expert.gate_proj, expert.up_proj))
    # Where the last projection is linear, the gate can come before it, on narrower rows.
    kind = fused_activation(expert.act_fn, is_gated=True)
    if kind and (down := segment_of(expert.down_proj)) is not None and down.bias is None:
        return ops.linear(ops.activation(wide, kind, gates), [down], residual=stream)
    update = activate_project(wide, expert.act_fn, expert.down_proj, is_gated=True)
    return stream + (gates * update).to(stream.dtype)


def _route(mlp: Any, index: int, normed: Tensor, current: Pass) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The router's logits, each token's experts and their weights, and the load for the balance loss."""
    router, batch = active_copy(mlp.gate), current.batch
    stock, returned = unwrapped(router), None
    if current.from_stock_call and not _routes_as_stock(mlp, router):
        logits, *returned = call_router(router, normed)
    elif is_fusable(router):
        logits = ops.linear(normed, [ops.Segment(weight_of(router))])
    else:
        logits = call_router(router, normed)[0]
    logits = balanced(mlp, logits, current.peers.first_row)
    # Qwen3-VL-MoE's router has no such switch, and always normalises.
    rescales = getattr(stock, "norm_topk_prob", True)
    top_k = stock.top_k if returned is None else returned[1].shape[1]
    if current.from_stock_call and current.balance_top_k not in (None, top_k):
        raise TigonError(
            f"A router chooses {top_k} experts, but the balance loss counts num_experts_per_tok = "
            f"{current.balance_top_k}. Make the two agree, or turn output_router_logits off."
        )
    replayed = None if batch.routes is None else batch.routes[:, index].int()
    chosen, weights, load = ops.route(
        logits, top_k, normalize=rescales, live=batch.live, needs_load=current.needs_load, replayed=replayed
    )
    if returned is not None:
        weights, chosen = returned[0].float(), returned[1].int()
    return logits, chosen, weights, load


def _routes_as_stock(mlp: Any, router: Any) -> bool:
    """Whether the router's choices still follow from its logits. LoRA changes only those."""
    while is_lora(router) and not has_own_hooks(router):
        router = router.base_layer
    return is_fusable(router) and stock_names(unwrapped_block(mlp)).get(type(router).__name__) is type(router)


def _can_fuse_experts(module: Any, current: Pass) -> bool:
    """The fused call adds the residual, which a hook or a wrapper on the experts must not see."""
    if not current.from_stock_call:
        return True
    bank = unwrapped(module)
    return not has_own_hooks(bank) and not is_wrapped_since(bank) and _computes_swiglu(bank)


def _mixture(mlp: Any, index: int, normed: Tensor, stream: Tensor, current: Pass, keeping: SavePolicy) -> Any:
    logits, chosen, weights, load = _route(mlp, index, normed, current)
    if current.routes is not None:
        current.routes[index] = chosen
    if hasattr(mlp, "shared_expert"):
        stream = _add_shared_expert(mlp, normed, stream)
    if (experts := experts_of(mlp.experts)) is not None and current.pasts:
        gate_up, down = (weight_of(experts.bank, name) for name in BANKS)
        serve: Serve = partial(experts_step, gate_up, down, experts.adapters, logits.shape[1])
        stream = current.peers.pooled(serve)(normed, Choices(chosen, weights), stream)
    elif experts is not None and _can_fuse_experts(mlp.experts, current):
        options = {"residual": stream, "adapters": experts.adapters, "keep": keeping.mlp}
        stream = experts.bank(normed, chosen, weights, mixing=current.peers.mixing, **options)
    else:
        stream = stream + mlp.experts(normed, chosen.clamp_min(0).long(), weights.to(normed.dtype))
    return (stream, logits, load) if current.needs_load else stream
