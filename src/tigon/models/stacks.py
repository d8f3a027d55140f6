"""The forward passes of the text stack and of the multimodal backbone around it.

Called from the level above, they take a Pass and return a `StackOutput` of packed tokens. Called directly,
they take and return what the stock modules do.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast
from transformers.utils.generic import ModelOutput

from tigon import ops
from tigon.errors import TigonError
from tigon.models.batch import NO_TOKEN
from tigon.models.layers import is_text_layer
from tigon.models.passes import PASS, Arguments, Pass, PassContext, PassOutputs, Runner
from tigon.models.patch.guards import check_text_stack
from tigon.models.patch.modules import has_own_hooks, is_patched, is_wrapped_since, shaped_output, weight_of
from tigon.models.patch.padding import calling_with, runs_user_code
from tigon.models.patch.stock_call import begin_pass
from tigon.models.patch.transformers_compat import CACHE, stock_output
from tigon.models.patch.wrappers import unwrapped_block
from tigon.models.projections import normalize
from tigon.models.rotary import text_table
from tigon.models.spec import ModelSpec
from tigon.ops.library import kernels

# By the index of a layer, the function that adds deepstack features to its output.
Injections = Mapping[int, Callable[[Tensor], Tensor]]


@dataclass
class StackOutput(ModelOutput):
    """A stack's results on packed tokens, as a ModelOutput so that trainers' wrappers find the tensors."""

    last_hidden_state: Tensor
    hidden_states: tuple[Tensor, ...] | None = None
    router_logits: tuple[Tensor, ...] | None = None
    router_loads: tuple[Tensor, ...] | None = None
    routes: dict[int, Tensor] | None = None
    outgoing: tuple[Tensor, ...] | None = None

    def pass_outputs(self) -> PassOutputs:
        """The results that Tigon's own passes return beside the head's."""
        return PassOutputs(
            outgoing=self.outgoing or (), router_loads=self.router_loads or (), routes=self.routes or {}
        )

    def stock_fields(self, current: Pass) -> dict[str, Any]:
        """The optional fields of a transformers output, in the layout of the call."""
        assert current.stock is not None
        call, restore = current.stock, current.padding.restore
        fields: dict[str, Any] = {CACHE: call.unfilled_cache if call.cache is None else call.cache}
        if self.hidden_states:
            fields["hidden_states"] = tuple(map(restore, self.hidden_states))
        if self.router_logits:
            fields["router_logits"] = tuple(restore(logits).flatten(0, 1) for logits in self.router_logits)
        return fields


def token_embedding(self: Any, input: Tensor, packed: bool = False) -> Tensor:
    """The embedding's `forward`. Packed ids are already checked, and may be NO_TOKEN.

    They come as [rows, tokens] all the same, which is what hooks expect.
    """
    if not packed:
        return nn.Embedding.forward(self, input)
    rows = ops.gather_rows(weight_of(self), input.flatten(), frozen_row=self.padding_idx)
    return shaped_output(rows, *input.shape, rows.shape[1])


def text_stack(self: Any, spec: ModelSpec, arguments: Arguments) -> Any:
    """The text stack's `forward`: the embedding, this pipeline stage's layers, and the final norm."""
    current = begin_pass(self, spec, arguments)
    if current.stock is not None:
        check_text_stack(self, spec)
    current = current.replace(rotary_table=_rotary_table(self, spec, current))
    stack, depth, runner = getattr(self, spec.layers), _depth(self, spec), current.context.runner
    layers = range(depth)[current.context.layers]
    injections: Injections
    if current.incoming:
        hidden, *deepstack = current.incoming
        injections = {index: features.add for index, features in enumerate(deepstack, layers.start)}
    else:
        hidden = _embeddings(getattr(self, spec.embedding), arguments, current)
        deepstack = list(arguments.get("deepstack_visual_embeds") or ())
        injections = dict(enumerate(partial(_inject, each, arguments, current) for each in deepstack))

    rows = max(len(hidden), current.context.parallel.dispatched_rows)
    if runner is not None and not current.batch.shared_lengths and runner.wants(stack, rows):
        output = _through_runner(runner, stack, depth, hidden, deepstack, current)
    else:
        output = _run_layers(stack, depth, hidden, current, injections)
    hidden = output.last_hidden_state

    if layers.stop == depth:
        with calling_with(None if current.stock is None else current.padding):
            output.last_hidden_state = normalize(hidden, getattr(self, spec.final_norm))
        if output.hidden_states:
            output.hidden_states += (output.last_hidden_state,)
    else:
        pending = (inject for index, inject in injections.items() if layers.stop <= index < depth)
        output.outgoing = (hidden, *(inject(torch.zeros_like(hidden)) for inject in pending))

    if PASS in arguments:
        return output
    return _as_stock(MoeModelOutputWithPast if spec.has_experts else BaseModelOutputWithPast, output, current)


def multimodal_stack(self: Any, spec: ModelSpec, arguments: Arguments) -> Any:
    """The backbone's `forward`: it runs the tower, and gives the text stack its features."""
    assert spec.tower is not None
    current, text = begin_pass(self, spec, arguments), getattr(self, spec.text_name)
    if current.incoming:
        return text(**{PASS: current})
    batch, embedding = current.batch, getattr(text, spec.embedding)
    hidden = _embeddings(embedding, arguments, current)
    deepstack: Sequence[Tensor] = ()
    if batch.patches is not None and batch.features is not None:
        vision = getattr(self, spec.tower.name)(batch.patches.pixels, None, **{PASS: current})
        # The caller's embeddings, or a hook's noise, may have filled the rows of media tokens.
        if arguments.get("inputs_embeds") is not None or embedding._forward_hooks:
            hidden = hidden.masked_fill(batch.features.index[:, None] >= 0, 0)
        features, *deepstack = current.context.parallel.features(
            [vision.pooler_output, *vision.get("deepstack_features", ())]
        )
        hidden = ops.select_rows(features, batch.features, base=hidden)
    if current.stock is not None and current.stock.cache is not None and current.stock.placed_media:
        self.rope_deltas = _rope_deltas(current)
    output = text(inputs_embeds=hidden, deepstack_visual_embeds=deepstack, **{PASS: current})
    if PASS in arguments:
        return output
    return _as_stock(stock_output(self, "ModelOutputWithPast"), output, current)


def reading_labelled_rows(model: Any, spec: ModelSpec, current: Pass) -> Pass:
    """The pass of a head that reads only the labelled rows, which the last layer then need not go beyond."""
    context, targets = current.context, current.batch.targets
    reads_routing = context.needs_router_loads or context.records_routes
    if targets is None or not context.drops_unread_rows or reads_routing or context.parallel.size > 1:
        return current
    rows = len(targets.rows.inverse)
    if kernels.last_layer_rows(rows, len(targets)) == rows:
        return current
    if current.stock is not None and (current.stock.keeps_hidden_states or _user_sees_last_rows(model, spec)):
        return current
    return current.replace(read_rows=targets.rows)


def _user_sees_last_rows(model: Any, spec: ModelSpec) -> bool:
    """Whether a user's hook or wrapper runs in the last layer, or between that and the loss."""
    backbone, text = getattr(model, spec.backbone), spec.text_of(model)
    if any(
        has_own_hooks(each) or not is_patched(each) or is_wrapped_since(each) for each in (backbone, text)
    ):
        return True
    last_layer = getattr(text, spec.layers)[_depth(text, spec) - 1]
    return any(map(runs_user_code, (last_layer, getattr(text, spec.final_norm), spec.head_of(model))))


def _depth(self: Any, spec: ModelSpec) -> int:
    """transformers runs every layer of a deepstack model, and otherwise at most the config's number."""
    count = len(getattr(self, spec.layers))
    return count if spec.has_deepstack else int(min(count, self.config.num_hidden_layers))


def _rotary_table(self: Any, spec: ModelSpec, current: Pass) -> Tensor:
    positions = current.batch.positions
    if current.stock is None:
        return self.rotary_emb.tigon_rotary.table(positions)  # type: ignore[no-any-return]
    return text_table(self.rotary_emb, positions, current.padding, has_axes=spec.mrope_section is not None)


def _run_layers(
    stack: nn.ModuleList, depth: int, hidden: Tensor, current: Pass, injections: Injections
) -> StackOutput:
    context, is_stock_call = current.context, current.stock is not None
    saves_states = current.stock is not None and current.stock.keeps_hidden_states
    states, logits, loads, routes = [hidden] if saves_states else [], [], [], {}
    on_all_rows = current.replace(read_rows=None)
    for index in range(depth)[context.layers]:
        layer, layer_pass = stack[index], current if index + 1 == depth else on_all_rows
        if is_stock_call and _has_user_code_around(layer):
            result = _call_padded(layer, hidden, layer_pass)
        else:
            result = layer(hidden, **{PASS: layer_pass})
        hidden, *routing = result if isinstance(result, tuple) else (result,)
        del result  # Otherwise it would keep a layer's output alive beside the copy that an injection makes.
        if layer_pass.read_rows is not None:
            hidden = ops.select_rows(hidden, layer_pass.read_rows.reversed())
        if routing and context.needs_router_loads:
            logits.append(routing[0])
            loads.append(routing[1])
        if routing and context.records_routes:
            routes[index] = routing[2]
        # As in transformers, a state is taken before the injection, and the last one's after the norm.
        if saves_states and index + 1 < depth:
            states.append(hidden)
        if index in injections:
            hidden = injections[index](hidden)
    return StackOutput(hidden, tuple(states), tuple(logits), tuple(loads), routes)


def _has_user_code_around(wrapper: Any) -> bool:
    layer = unwrapped_block(wrapper)
    if is_patched(layer):
        return has_own_hooks(wrapper) or has_own_hooks(layer) or is_wrapped_since(layer)
    if not any(map(is_text_layer, layer.modules())):
        raise TigonError(
            f"A {type(layer).__name__} was put among the text layers after the model was accelerated. Call "
            "tigon.accelerate(model) again."
        )
    return True


def _call_padded(layer: Any, hidden: Tensor, current: Pass) -> Any:
    """Calls a layer so that its hook or wrapper sees [rows, tokens, width], as it would in transformers."""
    result = layer(current.padding.restore(hidden), **{PASS: current})
    if isinstance(result, tuple):
        return (current.padding.remove(result[0]), *result[1:])
    return current.padding.remove(result)


def _through_runner(
    runner: Runner,
    stack: nn.ModuleList,
    depth: int,
    hidden: Tensor,
    deepstack: Sequence[Tensor],
    current: Pass,
) -> StackOutput:
    batch, outer = current.batch, current.context
    context = PassContext(
        parallel=outer.parallel, layers=outer.layers, needs_router_loads=outer.needs_router_loads
    )

    def blocks(
        rows: Sequence[Tensor], boundaries: ops.Boundaries, valid_rows: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        residual, table, *features = rows
        routes = None if batch.routes is None else features.pop()
        padded = replace(batch, boundaries=boundaries, valid_rows=valid_rows, routes=routes)
        injections = dict(enumerate(each.add for each in features))
        output = _run_layers(stack, depth, residual, Pass(padded, context, rotary_table=table), injections)
        return [output.last_hidden_state], list(output.router_loads or ())

    assert current.rotary_table is not None
    # With a row for each token, the features' shape no longer depends on the images.
    per_token = [ops.select_rows(each, batch.features) for each in deepstack[: len(stack)] if batch.features]
    per_token += [] if batch.routes is None else [batch.routes]
    rows = [hidden, current.rotary_table, *per_token]
    (hidden,), loads = runner.run(
        stack, blocks, rows, batch.boundaries, batch.valid_rows, outer.parallel.dispatched_rows
    )
    return StackOutput(hidden, router_loads=tuple(loads))


def _embeddings(table: Any, arguments: Arguments, current: Pass) -> Tensor:
    given: Tensor | None = arguments.get("inputs_embeds")
    if given is not None:
        return given if PASS in arguments else current.padding.remove(given)
    # A hook may depend on the width of the rows, as the size of NEFTune's noise does.
    is_hooked = hasattr(table, "neftune_noise_alpha") or (current.stock is not None and runs_user_code(table))
    ids = current.batch.token_ids
    ids = current.padding.place(ids, NO_TOKEN) if is_hooked else ids[None]
    embedded: Tensor = (
        table(ids, packed=True)
        if is_patched(table) and not is_wrapped_since(table)
        else table(ids.clamp_min(0).long()) * (ids >= 0)[..., None]
    )
    packed = current.padding.remove(embedded) if is_hooked else embedded.squeeze(0)
    return current.context.parallel.scatter(packed)


def _inject(features: Tensor, arguments: Arguments, current: Pass, hidden: Tensor) -> Tensor:
    """Adds deepstack features to the rows of the media tokens."""
    if current.batch.features is not None:
        return ops.select_rows(features, current.batch.features, base=hidden)
    # A trainer's own multimodal forward pass marks those tokens in its padded rows.
    marked = arguments["visual_pos_masks"]
    index = torch.where(marked, marked.flatten().cumsum(0).view_as(marked) - 1, -1)
    return ops.gather_rows(features, current.padding.pick(index).int(), base=hidden)


def _rope_deltas(current: Pass) -> Tensor:
    """How far each row's next position is from its token count. transformers' decoding adds this."""
    lengths = current.batch.sample_lengths
    rows = current.batch.positions.split(list(lengths), 1)
    deltas = [row.max().long() + 1 - length for row, length in zip(rows, lengths, strict=True)]
    return torch.stack(deltas)[:, None]


def _as_stock(output_class: Any, output: StackOutput, current: Pass) -> Any:
    hidden = current.padding.restore(output.last_hidden_state)
    return output_class(last_hidden_state=hidden, **output.stock_fields(current))
