"""The forward pass of a text layer and of its experts."""

from functools import partial
from typing import Any

from torch import Tensor
from transformers.integrations import moe

from tigon import ops
from tigon.errors import TigonError
from tigon.models.balance import balanced
from tigon.models.fp8 import fp8_of_experts
from tigon.models.mixers import MIXERS
from tigon.models.passes import Pass
from tigon.models.patch.activations import experts_obstacle, fused_activation
from tigon.models.patch.adapters import active_copy, experts_of, is_lora, segment_of, unwrapped
from tigon.models.patch.guards import check_text_layer, require_no_arguments
from tigon.models.patch.modules import (
    PATCHED,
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
from tigon.models.projections import (
    activate_project,
    add_normalize,
    feed_forward,
    normalize,
    normalize_project,
    project,
    project_all,
)
from tigon.models.recompute import SavePolicy
from tigon.models.spec import EXPERT_WEIGHTS, Experts, Mixer, MixerKind, Mlp, ModelSpec
from tigon.models.trace_ranges import Part, marked
from tigon.ops.decoding import RunExperts, experts_step
from tigon.ops.experts import Choices


def text_layer(
    self: Any,
    hidden_states: Tensor,
    *stock: Any,
    spec: ModelSpec,
    mixer: Mixer,
    tigon_pass: Pass | None = None,
    **named: Any,
) -> Any:
    """A decoder layer's `forward`. It returns the residual.

    If the pass asks for them, an MoE layer returns a tuple that goes on with the router's logits and load,
    and then the chosen experts. Checkpointing differentiates only what a layer returns.
    """
    if tigon_pass is None:
        return type(self).forward(self, hidden_states, *stock, **named)
    recompute = tigon_pass.context.recompute
    if tigon_pass.stock is None:
        return recompute.run(self, partial(_text_layer, self, spec, mixer, tigon_pass), hidden_states)
    require_no_arguments(self, stock, named)
    check_text_layer(self, spec, mixer)
    return recompute.run(self, partial(_in_stock_call, self, spec, mixer, tigon_pass), hidden_states)


def is_text_layer(module: Any) -> bool:
    """Whether the module has been given `text_layer` as its forward pass."""
    return getattr(vars(module).get(PATCHED), "func", None) is text_layer


def _in_stock_call(
    self: Any, spec: ModelSpec, mixer: Mixer, current: Pass, hidden: Tensor, saves: SavePolicy
) -> Any:
    """A layer that has a hook or a wrapper is given [rows, tokens, width], and returns the same shape."""
    padding = current.padding
    with calling_with(padding):
        if hidden.dim() == 2:
            return _text_layer(self, spec, mixer, current, hidden, saves)
        result = _text_layer(self, spec, mixer, current, padding.remove(hidden), saves)
    residual, *routing = result if isinstance(result, tuple) else (result,)
    # FSDP2 loses its hook on a view that is changed in place, and a user's hook may change this one.
    residual = padding.restore(residual).clone()
    return (residual, *routing) if routing else residual


def routed_experts(
    self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, **options: Any
) -> Tensor:
    """The `forward` of an MoE block's experts. The `options` are those of `ops.experts`."""
    if not options and not _computes_swiglu(self):
        return type(self).forward(self, hidden_states, top_k_index, top_k_weights)  # type: ignore[no-any-return]
    gate_up, down = weight_of(self, EXPERT_WEIGHTS[0]), weight_of(self, EXPERT_WEIGHTS[1])
    choices = top_k_index.int(), top_k_weights.float()
    fp8 = fp8_of_experts(self, hidden_states.device)
    return ops.experts(hidden_states, *choices, gate_up, down, fp8=fp8, **options)


def _computes_swiglu(experts: Any) -> bool:
    """Whether transformers' own forward pass of these experts would compute what the kernels do."""
    implementation = moe.ALL_EXPERTS_FUNCTIONS.get(experts.config._experts_implementation)
    return (
        experts_obstacle(experts) is None
        and is_stock_function(type(experts).forward)
        and (
            implementation is None
            or all(each.startswith(("transformers.", "tigon.")) for each in packages_of(implementation))
        )
    )


def _text_layer(
    self: Any, spec: ModelSpec, mixer: Mixer, current: Pass, hidden: Tensor, saves: SavePolicy
) -> Any:
    block, mlp, parallel = getattr(self, mixer.name), getattr(self, spec.mlp.name), current.context.parallel
    inputs, output = [getattr(block, each.name) for each in mixer.inputs], getattr(block, mixer.output.name)
    mixer_norm, mlp_norm = getattr(self, mixer.norm), getattr(self, spec.mlp.norm)
    is_dense = spec.experts is None or not hasattr(mlp, spec.experts.name)
    is_split = parallel.tp_size > 1 and mixer.output.axis is not None
    is_unsplit_mlp = parallel.tp_size == 1 and is_dense
    with marked(Part.DELTA_RULE if mixer.kind is MixerKind.DELTA_RULE else Part.ATTENTION):
        if is_split:
            residual = hidden
            projected = project_all(parallel.gather(normalize(hidden, mixer_norm)), inputs)
        else:
            projected, residual = normalize_project(hidden, mixer_norm, inputs)
        mixed = MIXERS[mixer.kind](mixer, block, current, saves, projected)
        del projected
        rows = current.read_rows
        if rows is not None and is_dense:
            mixed, residual = ops.select_rows(mixed, rows), ops.select_rows(residual, rows)
        update = project(mixed, output, residual=residual if is_unsplit_mlp else None)
    with marked(Part.MLP if is_dense else Part.EXPERTS):
        if is_unsplit_mlp:
            gate_up, down = _projections(spec.mlp, mlp)
            return feed_forward(update, mlp_norm, gate_up, mlp.act_fn, down, saves.mlp)
        normed, residual = add_normalize(residual, parallel.scatter(update) if is_split else update, mlp_norm)
        if not is_dense:
            with calling_with(None):  # transformers flattens the rows for the router and the experts too.
                result = _moe_block(spec, mlp, block.layer_idx, normed, residual, current, saves)
            if rows is None:
                return result
            residual, *routing = result if isinstance(result, tuple) else (result,)
            return (ops.select_rows(residual, rows), *routing) if routing else ops.select_rows(residual, rows)
        gate_up, down = _projections(spec.mlp, mlp)
        wide = project_all(parallel.gather(normed), gate_up)
        return residual + parallel.scatter(activate_project(wide, mlp.act_fn, down, is_gated=True))


def _projections(names: Mlp, mlp: Any) -> tuple[tuple[Any, Any], Any]:
    """An MLP's gate and up projections, and its down projection."""
    return (getattr(mlp, names.gate.name), getattr(mlp, names.up.name)), getattr(mlp, names.down.name)


def _add_shared_expert(names: Mlp, expert: Any, gate: Any, normed: Tensor, residual: Tensor) -> Tensor:
    gates = project(normed, gate).float().sigmoid()
    gate_up, down = _projections(names, expert)
    wide = project_all(normed, gate_up)
    # If the down projection is purely linear, the gate can be applied before it, to narrower rows.
    kind = fused_activation(expert.act_fn, is_gated=True)
    if kind and (segment := segment_of(down)) is not None and segment.bias is None:
        return ops.linear(ops.activation(wide, kind, gates), [segment], residual=residual)
    update = activate_project(wide, expert.act_fn, down, is_gated=True)
    return residual + (gates * update).to(residual.dtype)


def _route(
    names: Experts, mlp: Any, index: int, normed: Tensor, current: Pass
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The router's logits, each token's experts and their weights, and the load for the balance loss."""
    router, batch, context = active_copy(getattr(mlp, names.router)), current.batch, current.context
    base, returned = unwrapped(router), None
    if current.stock is not None and not _routes_as_stock(mlp, router):
        logits, *returned = call_router(router, normed)
    elif is_fusable(router):
        logits = ops.linear(normed, [ops.Segment(weight_of(router))])
    else:
        logits = call_router(router, normed)[0]
    logits = balanced(mlp, logits, context.parallel.first_row)
    # Qwen3-VL-MoE's router has no such switch, and always normalises.
    rescales = getattr(base, "norm_topk_prob", True)
    top_k = base.top_k if returned is None else returned[1].shape[1]
    if current.stock is not None and current.stock.balance_top_k not in (None, top_k):
        raise TigonError(
            f"A router chooses {top_k} experts, but the balance loss counts num_experts_per_tok = "
            f"{current.stock.balance_top_k}. Make the two agree, or turn output_router_logits off."
        )
    replayed = None if batch.routes is None else batch.routes[:, index].int()
    chosen, weights, load = ops.route(
        logits,
        top_k,
        normalize=rescales,
        valid=batch.valid_rows,
        needs_load=context.needs_router_loads,
        replayed=replayed,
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
    if current.stock is None:
        return True
    experts = unwrapped(module)
    return not has_own_hooks(experts) and not is_wrapped_since(experts) and _computes_swiglu(experts)


def _moe_block(
    spec: ModelSpec, mlp: Any, index: int, normed: Tensor, residual: Tensor, current: Pass, saves: SavePolicy
) -> Any:
    names, context = spec.experts, current.context
    assert names is not None
    logits, chosen, weights, load = _route(names, mlp, index, normed, current)
    if names.shared and names.shared_gate:
        shared, gate = getattr(mlp, names.shared), getattr(mlp, names.shared_gate)
        residual = _add_shared_expert(spec.mlp, shared, gate, normed, residual)
    module = getattr(mlp, names.name)
    if (experts := experts_of(module)) is not None and context.decode_cache:
        gate_up, down = (weight_of(experts.module, name) for name in EXPERT_WEIGHTS)
        step: RunExperts = partial(experts_step, gate_up, down, experts.adapters, logits.shape[1])
        residual = context.parallel.dispatch_decoding(step)(normed, Choices(chosen, weights), residual)
    elif experts is not None and _can_fuse_experts(module, current):
        options = {"residual": residual, "adapters": experts.adapters, "save": saves.mlp}
        residual = experts.module(normed, chosen, weights, dispatcher=context.parallel.dispatcher, **options)
    else:
        residual = residual + module(normed, chosen.clamp_min(0).long(), weights.to(normed.dtype))
    if context.records_routes:
        return residual, logits, load, chosen
    return (residual, logits, load) if context.needs_router_loads else residual
