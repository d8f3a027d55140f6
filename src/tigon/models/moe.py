"""The MoE block of a text layer: bound whole, or composed around token dispatch and wrapped modules."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations import moe

from tigon import ops
from tigon.errors import TigonError
from tigon.models.balance import router_bias
from tigon.models.fp8 import fp8_of_experts
from tigon.models.passes import Pass
from tigon.models.patch.activations import experts_obstacle, fused_activation
from tigon.models.patch.adapters import active_copy, experts_of, is_lora, segment_of, unwrapped
from tigon.models.patch.modules import (
    has_own_hooks,
    is_fusable,
    is_stock_function,
    is_wrapped_since,
    needs_call,
    packages_of,
    weight_of,
)
from tigon.models.patch.transformers_compat import call_router, stock_names
from tigon.models.patch.wrappers import unwrapped_block
from tigon.models.projections import (
    activate_project,
    mlp_projections,
    norm_of,
    project,
    project_all,
)
from tigon.models.spec import EXPERT_WEIGHTS, Experts, Mlp, ModelSpec
from tigon.ops.decoding import RunExperts, experts_step
from tigon.ops.experts import Choices
from tigon.ops.layer import SavePolicy
from tigon.ops.moe import Router, SharedExpert, moe_block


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


def bind_moe(spec: ModelSpec, layer: Any, device: torch.device, is_stock_call: bool) -> ops.Block | None:
    """The layer's norm, router and experts as one block, or None if one of those modules has to be called."""
    names, mlp = spec.experts, spec.mlp_of(layer)
    assert names is not None
    norm, router = norm_of(getattr(layer, spec.mlp.norm)), active_copy(getattr(mlp, names.router))
    experts = experts_of(getattr(mlp, names.name))
    if norm is None or not is_fusable(router) or (is_stock_call and not _routes_as_stock(mlp, router)):
        return None
    if experts is None or needs_call(experts.module):
        return None
    shared = None
    if names.shared and names.shared_gate:
        shared = _bind_shared_expert(spec.mlp, getattr(mlp, names.shared), getattr(mlp, names.shared_gate))
        if shared is None:
            return None
    fp8 = fp8_of_experts(experts.module, device)
    gate_up, down = (
        ops.Segment(weight_of(experts.module, name), None, adapter, fp8)
        for name, adapter in zip(EXPERT_WEIGHTS, experts.adapters, strict=True)
    )
    choice = Router(ops.Segment(weight_of(router)), router.top_k, _normalizes(router))
    return moe_block(norm, choice, gate_up, down, shared)


def _bind_shared_expert(names: Mlp, expert: Any, gate_module: Any) -> SharedExpert | None:
    up_modules, down_module = mlp_projections(names, expert)
    gate, first, second, down = map(segment_of, (gate_module, *up_modules, down_module))
    kind = fused_activation(expert.act_fn, is_gated=True)
    if kind and gate and first and second and down and first.fp8 is second.fp8 and down.bias is None:
        return SharedExpert(gate, [first, second], kind, down)
    return None


def runs_bound(spec: ModelSpec, layer: Any, current: Pass) -> bool:
    """Whether this pass may run the block that `bind_moe` returned."""
    assert spec.experts is not None
    if current.stock is not None:
        _check_top_k(current, active_copy(getattr(spec.mlp_of(layer), spec.experts.router)).top_k)
    return current.context.parallel.dispatcher is None and (
        current.stock is None or _can_fuse_experts(spec.experts_of(layer))
    )


def with_routing(residual: Tensor, routing: Sequence[Tensor | None], current: Pass) -> Any:
    """A layer's result. `routing` is the router's logits, its load and the chosen experts."""
    logits, load, chosen = routing
    if current.context.needs_router_loads and (copies := current.batch.copies) is not None:
        assert logits is not None and chosen is not None
        load = _load_of_copies(logits, chosen, copies)
    if current.context.records_routes:
        return residual, logits, load, chosen
    return (residual, logits, load) if current.context.needs_router_loads else residual


def _load_of_copies(logits: Tensor, chosen: Tensor, copies: Tensor) -> Tensor:
    """The load that `ops.route` would return if each row were there `copies` times."""
    probabilities = logits.float().softmax(1)
    is_chosen = torch.zeros_like(probabilities).scatter_(1, chosen.clamp_min(0).long(), 1)
    return (torch.stack([is_chosen, probabilities]) * copies[:, None]).sum(1)


def _normalizes(router: Any) -> bool:
    # Qwen3-VL-MoE's router has no such switch, and always normalises.
    return bool(getattr(router, "norm_topk_prob", True))


def _check_top_k(current: Pass, top_k: int) -> None:
    if current.stock is not None and current.stock.balance_top_k not in (None, top_k):
        raise TigonError(
            f"A router chooses {top_k} experts, but the balance loss counts num_experts_per_tok = "
            f"{current.stock.balance_top_k}. Make the two agree, or turn output_router_logits off."
        )


def _add_shared_expert(names: Mlp, expert: Any, gate: Any, normed: Tensor, residual: Tensor) -> Tensor:
    gates = project(normed, gate).float().sigmoid()
    gate_up, down = mlp_projections(names, expert)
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


def routing_inputs(mlp: Any, index: int, current: Pass, rows: int) -> RoutingInputs:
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
    top_k = base.top_k if returned is None else returned[1].shape[1]
    _check_top_k(current, top_k)
    chosen, weights, load = ops.route(
        logits,
        top_k,
        normalize=_normalizes(base),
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


def _can_fuse_experts(module: Any) -> bool:
    """The fused call adds the residual, which a hook or a wrapper on the experts must not see."""
    experts = unwrapped(module)
    return not has_own_hooks(experts) and not is_wrapped_since(experts) and _computes_swiglu(experts)


def moe_in_parts(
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
    elif experts is not None and (current.stock is None or _can_fuse_experts(module)):
        options = {"residual": residual, "adapters": experts.adapters, "save": saves.mlp}
        residual = experts.module(normed, chosen, weights, dispatcher=context.parallel.dispatcher, **options)
    else:
        residual = residual + module(normed, chosen.clamp_min(0).long(), weights.to(normed.dtype))
    return with_routing(residual, (logits, load, chosen), current)
