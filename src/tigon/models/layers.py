"""The forward pass of a text layer: one call where nothing comes between its blocks, and else composed."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon import ops
from tigon.models import trace_ranges
from tigon.models.binding import Bindings
from tigon.models.fp8 import is_fp8_paused
from tigon.models.mixers import MIXERS, bind_mixer, project_to_local_heads
from tigon.models.moe import bind_moe, moe_in_parts, routing_inputs, runs_bound, with_routing
from tigon.models.passes import Pass
from tigon.models.patch.guards import check_text_layer, require_no_arguments
from tigon.models.patch.modules import PATCHED
from tigon.models.patch.padding import calling_with
from tigon.models.projections import (
    activate_project,
    bind_linear,
    bind_mlp,
    bind_norm_linear,
    feed_forward,
    joined,
    mlp_projections,
    normalize,
    normalize_project,
    normalize_residual,
    project,
    project_all,
)
from tigon.models.spec import Mixer, MixerKind, ModelSpec
from tigon.models.trace_ranges import Part, marked
from tigon.ops.layer import LayerBatch, SavePolicy


class BoundLayer(NamedTuple):
    """A text layer as one call, and its first half. Each is None if one of its modules has to be called."""

    whole: ops.Layer | None
    mixer_half: ops.Layer | None
    has_experts: bool


class _Use(NamedTuple):
    """What a binding depends on, beside the layer's modules."""

    is_stock_call: bool
    is_fp8_paused: bool
    device: torch.device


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
    use = _Use(is_stock_call, is_fp8_paused(), hidden_states.device)
    bound = bindings.get(self, use, _bind, spec, mixer, use)
    if hidden_states.dim() == 2:
        return _run(self, spec, mixer, bound, tigon_pass, hidden_states)
    # A layer that has a hook or a wrapper is given [rows, tokens, width], and returns the same shape. FSDP2
    # loses its hook on a view that is changed in place, and a user's hook may change this one.
    padding = tigon_pass.padding
    result = _run(self, spec, mixer, bound, tigon_pass, padding.remove(hidden_states))
    residual, *routing = result if isinstance(result, tuple) else (result,)
    residual = padding.restore(residual).clone()
    return (residual, *routing) if routing else residual


def is_text_layer(module: Any) -> bool:
    """Whether the module has been given `text_layer` as its forward pass."""
    return getattr(vars(module).get(PATCHED), "func", None) is text_layer


def _bind(self: Any, spec: ModelSpec, mixer: Mixer, use: _Use) -> BoundLayer:
    if use.is_stock_call:
        check_text_layer(self, spec, mixer)
    block, mlp = getattr(self, mixer.name), spec.mlp_of(self)
    mixer_half = (
        bind_norm_linear(getattr(self, mixer.norm), [getattr(block, each.name) for each in mixer.inputs]),
        bind_mixer(mixer, block),
        bind_linear(getattr(block, mixer.output.name)),
    )
    if has_experts := spec.experts_of(self) is not None:
        second_half = bind_moe(spec, self, use.device, use.is_stock_call)
    else:
        gate_up, down = mlp_projections(spec.mlp, mlp)
        second_half = bind_mlp(getattr(self, spec.mlp.norm), gate_up, mlp.act_fn, down)
    return BoundLayer(joined(*mixer_half, second_half), joined(*mixer_half), has_experts)


def _run(self: Any, spec: ModelSpec, mixer: Mixer, bound: BoundLayer, current: Pass, hidden: Tensor) -> Any:
    context, recompute = current.context, current.context.recompute
    # A profile attributes time to the two halves of a layer, and so needs them apart.
    is_split = _splits_mixer(current) or trace_ranges.shown
    if bound.whole is None or is_split or (bound.has_experts and not runs_bound(spec, self, current)):
        return recompute.run_in_parts(self, partial(_in_parts, self, spec, mixer, bound, current), hidden)
    rows = (None, None) if current.read_rows is None else (current.read_rows.index, current.read_rows.inverse)
    if not bound.has_experts:
        return recompute.run_whole(self, bound.whole, hidden, _layer_batch(current, *rows)).y
    routing = routing_inputs(spec.mlp_of(self), getattr(self, mixer.name).layer_idx, current, len(hidden))
    returns_routing = context.needs_router_loads or context.records_routes
    outputs = recompute.run_whole(
        self, bound.whole, hidden, _layer_batch(current, *rows, *routing), returns_routing
    )
    return with_routing(outputs.y, (outputs.logits, outputs.load, outputs.chosen), current)


def _splits_mixer(current: Pass) -> bool:
    """Whether collectives or a KV cache lie between the mixer and its projections."""
    context = current.context
    return context.parallel.size > 1 or current.fills_cache or context.decode_cache is not None


def _layer_batch(current: Pass, *optional: Tensor | None) -> LayerBatch:
    return current.batch.boundaries.with_table(current.rotary_table, *optional)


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
    is_dense = not bound.has_experts
    with calling_with(None if current.stock is None else current.padding):
        with marked(Part.DELTA_RULE if mixer.kind is MixerKind.DELTA_RULE else Part.ATTENTION):
            hidden, update = _mixer_half(self, mixer, bound, current, hidden, saves)
        with marked(Part.MLP if is_dense else Part.EXPERTS):
            routing = (
                None
                if is_dense
                else routing_inputs(mlp, getattr(self, mixer.name).layer_idx, current, len(hidden))
            )
            if current.read_rows is not None:
                hidden = ops.select_rows(hidden, current.read_rows)
            if is_dense and parallel.tp_size == 1:
                gate_up, down = mlp_projections(spec.mlp, mlp)
                return feed_forward(hidden, norm, gate_up, mlp.act_fn, down, saves)
            normed, residual = normalize_residual(hidden, update, norm)
            if routing is None:
                gate_up, down = mlp_projections(spec.mlp, mlp)
                return residual + parallel.split_mlp(
                    lambda rows: activate_project(
                        project_all(rows, gate_up), mlp.act_fn, down, is_gated=True
                    ),
                    normed,
                    needs_output=saves.needs_output,
                )
            with calling_with(None):  # transformers flattens the rows for the router and the experts too.
                return moe_in_parts(spec, mlp, routing, normed, residual, current, saves)


def _mixer_half(
    self: Any, mixer: Mixer, bound: BoundLayer, current: Pass, hidden: Tensor, saves: SavePolicy
) -> tuple[Tensor, Tensor | None]:
    """Returns the residual, and the mixer's update to it if that is still to be added."""
    if bound.mixer_half and not _splits_mixer(current):
        return bound.mixer_half(hidden, _layer_batch(current), saves).y, None
    block, norm, parallel = getattr(self, mixer.name), getattr(self, mixer.norm), current.context.parallel
    inputs, output = [getattr(block, each.name) for each in mixer.inputs], getattr(block, mixer.output.name)
    if is_split := parallel.tp_size > 1:
        project_inputs = partial(project_to_local_heads, mixer, block, parallel, inputs)
        projected, residual = parallel.column_parallel(project_inputs, normalize(hidden, norm)), hidden
    else:
        projected, residual = normalize_project(hidden, norm, inputs)
    mixed = MIXERS[mixer.kind](mixer, block, current, saves, projected)
    del projected
    if is_split:
        return residual, parallel.row_parallel(partial(project, module=output), mixed)
    return project(mixed, output, residual=residual), None
