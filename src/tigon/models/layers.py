"""The forward pass of a text layer and of its experts."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from transformers.integrations import moe

from tigon import ops
from tigon.errors import TigonError
from tigon.models import trace_ranges
from tigon.models.balance import router_bias
from tigon.models.binding import Bindings
from tigon.models.fp8 import fp8_of_experts, is_fp8_paused
from tigon.models.mixers import MIXERS, bind_mixer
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
    bind_linear,
    bind_mlp,
    bind_norm_linear,
    feed_forward,
    joined,
    normalize,
    normalize_project,
    normalize_residual,
    project,
    project_all,
)
from tigon.models.spec import EXPERT_WEIGHTS, Experts, Mixer, MixerKind, Mlp, ModelSpec
from tigon.models.trace_ranges import Part, marked
from tigon.ops.decoding import RunExperts, experts_step
from tigon.ops.experts import Choices
from tigon.ops.layer import LayerBatch, SavePolicy


class BoundLayer(NamedTuple):
    """A text layer as one call, and its first half. Each is None if one of its modules has to be called."""

    whole: ops.Layer | None
    mixer_half: ops.Layer | None


def text_layer(
    self: Any,
    hidden_states: Tensor,
    *stock: Any,
    spec: ModelSpec,
    mixer: Mixer,
    bindings: Bindings[BoundLayer],
    tigon_pass: Pass | None = None,
    **named: Any,
) -> Any:
    """A decoder layer's `forward`. It returns the residual.

    If the pass asks for them, an MoE layer returns a tuple that goes on with the router's logits and load,
    and then the chosen experts. Checkpointing differentiates only what a layer returns.
    """
    if tigon_pass is None:
        return type(self).forward(self, hidden_states, *stock, **named)
    if is_stock_call := tigon_pass.stock is not None:
        require_no_arguments(self, stock, named)
    bound = bindings.get(self, (is_stock_call, is_fp8_paused()), _bind, spec, mixer, is_stock_call)
    if hidden_states.dim() == 2:
        return _run(self, spec, mixer, bound, tigon_pass, hidden_states)
    # A layer that has a hook or a wrapper is given [rows, tokens, width], and returns the same shape. FSDP2
    # loses its hook on a view that is changed in place, and a user's hook may change this one.
    padding = tigon_pass.padding
    result = _run(self, spec, mixer, bound, tigon_pass, padding.remove(hidden_states))
    return _with_residual(result, lambda residual: padding.restore(residual).clone())


def is_text_layer(module: Any) -> bool:
    """Whether the module has been given `text_layer` as its forward pass."""
    return getattr(vars(module).get(PATCHED), "func", None) is text_layer


def _bind(self: Any, spec: ModelSpec, mixer: Mixer, is_stock_call: bool) -> BoundLayer:
    if is_stock_call:
        check_text_layer(self, spec, mixer)
    block, mlp = getattr(self, mixer.name), spec.mlp_of(self)
    mixer_half = (
        bind_norm_linear(getattr(self, mixer.norm), [getattr(block, each.name) for each in mixer.inputs]),
        bind_mixer(mixer, block),
        bind_linear(getattr(block, mixer.output.name)),
    )
    feed_forward = None
    if spec.experts_of(self) is None:
        gate_up, down = _projections(spec.mlp, mlp)
        feed_forward = bind_mlp(getattr(self, spec.mlp.norm), gate_up, mlp.act_fn, down)
    return BoundLayer(joined(*mixer_half, feed_forward), joined(*mixer_half))


def _run(self: Any, spec: ModelSpec, mixer: Mixer, bound: BoundLayer, current: Pass, hidden: Tensor) -> Any:
    recompute = current.context.recompute
    # A profile attributes time to the two halves of a layer, and so needs them apart.
    if bound.whole and not _splits_mixer(current) and not trace_ranges.shown:
        return recompute.run_whole(self, bound.whole, hidden, _layer_batch(current, current.read_rows)).y
    return recompute.run_in_parts(self, partial(_in_parts, self, spec, mixer, bound, current), hidden)


def _splits_mixer(current: Pass) -> bool:
    """Whether collectives or a KV cache lie between the mixer and its projections."""
    context = current.context
    return context.parallel.size > 1 or current.fills_cache or context.decode_cache is not None


def _layer_batch(current: Pass, rows: ops.Selection | None) -> LayerBatch:
    batch = current.batch.boundaries.with_table(current.rotary_table)
    return batch if rows is None else batch._replace(rows=rows.index, inverse_rows=rows.inverse)


def _with_residual(result: Any, change: Callable[[Tensor], Tensor]) -> Any:
    return (change(result[0]), *result[1:]) if isinstance(result, tuple) else change(result)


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


def _in_parts(
    self: Any,
    spec: ModelSpec,
    mixer: Mixer,
    bound: BoundLayer,
    current: Pass,
    hidden: Tensor,
    saves: SavePolicy,
) -> Any:
    """Composes a layer from its blocks, with collectives, the KV cache and wrapped modules between them."""
    mlp, norm, parallel = spec.mlp_of(self), getattr(self, spec.mlp.norm), current.context.parallel
    is_dense = spec.experts_of(self) is None
    with calling_with(None if current.stock is None else current.padding):
        with marked(Part.DELTA_RULE if mixer.kind is MixerKind.DELTA_RULE else Part.ATTENTION):
            hidden, update = _mixer_half(self, mixer, bound, current, hidden, saves)
        with marked(Part.MLP if is_dense else Part.EXPERTS):
            routing = (
                None if is_dense else _routing(mlp, getattr(self, mixer.name).layer_idx, current, len(hidden))
            )
            if current.read_rows is not None:
                hidden = ops.select_rows(hidden, current.read_rows)
            if is_dense and parallel.tp_size == 1:
                gate_up, down = _projections(spec.mlp, mlp)
                return feed_forward(hidden, norm, gate_up, mlp.act_fn, down, saves)
            normed, residual = normalize_residual(hidden, update, norm)
            if routing is None:
                gate_up, down = _projections(spec.mlp, mlp)
                wide = project_all(parallel.gather(normed), gate_up)
                return residual + parallel.scatter(activate_project(wide, mlp.act_fn, down, is_gated=True))
            with calling_with(None):  # transformers flattens the rows for the router and the experts too.
                return _moe_block(spec, mlp, routing, normed, residual, current, saves)


def _mixer_half(
    self: Any, mixer: Mixer, bound: BoundLayer, current: Pass, hidden: Tensor, saves: SavePolicy
) -> tuple[Tensor, Tensor | None]:
    """Returns the residual, and the mixer's update to it if that is still to be added."""
    if bound.mixer_half and not _splits_mixer(current):
        return bound.mixer_half(hidden, _layer_batch(current, None), saves).y, None
    block, norm, parallel = getattr(self, mixer.name), getattr(self, mixer.norm), current.context.parallel
    inputs, output = [getattr(block, each.name) for each in mixer.inputs], getattr(block, mixer.output.name)
    if is_split := parallel.tp_size > 1 and mixer.output.axis is not None:
        projected, residual = project_all(parallel.gather(normalize(hidden, norm)), inputs), hidden
    else:
        projected, residual = normalize_project(hidden, norm, inputs)
    mixed = MIXERS[mixer.kind](mixer, block, current, saves, projected)
    del projected
    if is_split:
        return residual, parallel.scatter(project(mixed, output))
    return project(mixed, output, residual=residual), None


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


class RoutingInputs(NamedTuple):
    """What decides a token's experts beside the router. See `ops.route`."""

    valid_rows: Tensor | None
    replayed: Tensor | None
    bias: Tensor | None


def _routing(mlp: Any, index: int, current: Pass, rows: int) -> RoutingInputs:
    """The inputs for the rows that reach the MoE block of layer `index`, of the `rows` that enter it."""
    batch, bias = current.batch, router_bias(mlp, rows, current.context.parallel.first_row)
    replayed = None if batch.routes is None else batch.routes[:, index].int()
    if current.read_rows is None:
        return RoutingInputs(batch.valid_rows, replayed, bias)
    read = current.read_rows.index
    return RoutingInputs(
        None, *(None if each is None else each.index_select(0, read) for each in (replayed, bias))
    )


def _route(
    names: Experts, mlp: Any, routing: RoutingInputs, normed: Tensor, current: Pass
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The router's logits, each token's experts and their weights, and the load for the balance loss."""
    router = active_copy(getattr(mlp, names.router))
    base, returned = unwrapped(router), None
    if current.stock is not None and not _routes_as_stock(mlp, router):
        logits, *returned = call_router(router, normed)
    elif is_fusable(router):
        logits = ops.linear(normed, [ops.Segment(weight_of(router))])
    else:
        logits = call_router(router, normed)[0]
    if routing.bias is not None:
        logits = logits + routing.bias
    # Qwen3-VL-MoE's router has no such switch, and always normalises.
    rescales = getattr(base, "norm_topk_prob", True)
    top_k = base.top_k if returned is None else returned[1].shape[1]
    if current.stock is not None and current.stock.balance_top_k not in (None, top_k):
        raise TigonError(
            f"A router chooses {top_k} experts, but the balance loss counts num_experts_per_tok = "
            f"{current.stock.balance_top_k}. Make the two agree, or turn output_router_logits off."
        )
    chosen, weights, load = ops.route(
        logits,
        top_k,
        normalize=rescales,
        valid=routing.valid_rows,
        needs_load=current.context.needs_router_loads,
        replayed=routing.replayed,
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
    spec: ModelSpec,
    mlp: Any,
    routing: RoutingInputs,
    normed: Tensor,
    residual: Tensor,
    current: Pass,
    saves: SavePolicy,
) -> Any:
    names, context = spec.experts, current.context
    assert names is not None
    logits, chosen, weights, load = _route(names, mlp, routing, normed, current)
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
