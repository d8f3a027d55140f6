"""The forward passes of the text stack and of the multimodal model around it.

Called from the level above, they take a Pass and return packed tokens. Called alone, they take and return
what the stock modules do.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from tigon import ops
from tigon.errors import TigonError
from tigon.models.batch import NO_TOKEN
from tigon.models.parts import normalize
from tigon.models.passes import PASS, Arguments, Pass, Runner, begin_pass
from tigon.models.patch.guards import check_text_stack
from tigon.models.patch.modules import has_own_hooks, is_patched, is_wrapped_since, shaped_output, weight_of
from tigon.models.patch.padding import calling_with, runs_user_code
from tigon.models.patch.transformers_compat import stock_output
from tigon.models.patch.wrappers import unwrapped_block
from tigon.models.rotary import text_table


def token_embedding(self: Any, input: Tensor, packed: bool = False) -> Tensor:
    """Packed ids have been checked, and may be NO_TOKEN. They come in rows, as hooks expect."""
    if not packed:
        return nn.Embedding.forward(self, input)
    rows = ops.gather_rows(weight_of(self), input.flatten(), frozen_row=self.padding_idx)
    return shaped_output(rows, *input.shape, rows.shape[1])


def text_stack(self: Any, arguments: Arguments) -> Any:
    current = begin_pass(self, arguments)
    positions = current.batch.positions
    if current.from_stock_call:
        check_text_stack(self)
        has_axes = self.config.model_type.startswith(("qwen3_vl", "qwen3_5"))
        current.rotary_table = text_table(self.rotary_emb, positions, current.padding, has_axes=has_axes)
    else:
        current.rotary_table = self.rotary_emb.tigon_rotary.table(positions)
    layers = range(_depth(self))[current.layers]
    injections: dict[int, Callable[[Tensor], Tensor]]
    if current.incoming:
        hidden, *deepstack = current.incoming
        injections = {index: features.add for index, features in enumerate(deepstack, layers.start)}
    else:
        hidden = _embeddings(self.embed_tokens, arguments, current)
        deepstack = list(arguments.get("deepstack_visual_embeds") or ())
        injections = dict(enumerate(partial(_inject, each, arguments, current) for each in deepstack))

    if current.runner is not None and current.runner.wants(self.layers, len(hidden)):
        hidden = _through_runner(self, current.runner, hidden, deepstack, current)
    else:
        hidden = _run_layers(self, hidden, current, injections)

    if layers.stop == _depth(self):
        with calling_with(current.padding if current.from_stock_call else None):
            hidden = normalize(hidden, self.norm)
        current.record(hidden)
    else:
        due = (inject for index, inject in injections.items() if layers.stop <= index < _depth(self))
        current.outgoing = [hidden, *(inject(torch.zeros_like(hidden)) for inject in due)]

    output = MoeModelOutputWithPast if getattr(self.config, "num_experts", 0) else BaseModelOutputWithPast
    return _result(output, hidden, arguments, current)


def multimodal_stack(self: Any, arguments: Arguments) -> Any:
    current = begin_pass(self, arguments)
    output = stock_output(self, "ModelOutputWithPast")
    if current.incoming:
        return _result(output, self.language_model(**{PASS: current})[0], arguments, current)
    batch = current.batch
    hidden = _embeddings(self.language_model.embed_tokens, arguments, current)
    deepstack: Sequence[Tensor] = ()
    if batch.patches is not None and batch.features is not None:
        seen = self.visual(batch.patches.pixels, None, **{PASS: current})
        # Given embeddings, or a hook's noise, may have filled the media's rows.
        if arguments.get("inputs_embeds") is not None or self.language_model.embed_tokens._forward_hooks:
            hidden = hidden.masked_fill(batch.features.index[:, None] >= 0, 0)
        features, *deepstack = current.peers.features(
            [seen.pooler_output, *seen.get("deepstack_features", ())]
        )
        hidden = ops.select_rows(features, batch.features, base=hidden)
    if current.cache is not None and current.placed_media:
        self.rope_deltas = _rope_deltas(current)
    hidden = self.language_model(inputs_embeds=hidden, deepstack_visual_embeds=deepstack, **{PASS: current})[
        0
    ]
    return _result(output, hidden, arguments, current)


def _depth(self: Any) -> int:
    """transformers runs all of Qwen3-VL's layers, and in other families at most the config's number."""
    if hasattr(self, "_deepstack_process"):
        return len(self.layers)
    return int(min(len(self.layers), self.config.num_hidden_layers))


def _run_layers(
    self: Any, hidden: Tensor, current: Pass, injections: Mapping[int, Callable[[Tensor], Tensor]]
) -> Tensor:
    depth = _depth(self)
    current.record(hidden)
    for index in range(depth)[current.layers]:
        layer = self.layers[index]
        if current.from_stock_call and _has_user_code_around(layer):
            hidden = _call_on_rows(layer, hidden, current)
        else:
            hidden = layer(hidden, **{PASS: current})
        if isinstance(hidden, tuple):
            hidden, logits, load = hidden
            current.router_logits.append(logits)
            current.loads.append(load)
        # As in transformers, a layer's state comes before the injection, and the last one's after the norm.
        if index + 1 < depth:
            current.record(hidden)
        if index in injections:
            hidden = injections[index](hidden)
    return hidden


def _has_user_code_around(wrapper: Any) -> bool:
    layer = unwrapped_block(wrapper)
    if is_patched(layer):
        return has_own_hooks(wrapper) or has_own_hooks(layer) or is_wrapped_since(layer)
    if not any(is_patched(part) and hasattr(part, "mlp") for part in layer.modules()):
        raise TigonError(
            f"A {type(layer).__name__} was put among the text layers after the model was accelerated. Call "
            "tigon.accelerate(model) again."
        )
    return True


def _call_on_rows(layer: Any, hidden: Tensor, current: Pass) -> Any:
    """A hook or a wrapper sees [rows, tokens, width], as it would in transformers."""
    result = layer(current.padding.restore(hidden), **{PASS: current})
    if isinstance(result, tuple):
        return (current.padding.remove(result[0]), *result[1:])
    return current.padding.remove(result)


def _through_runner(
    self: Any, runner: Runner, hidden: Tensor, deepstack: Sequence[Tensor], current: Pass
) -> Tensor:
    def blocks(
        rows: Sequence[Tensor], boundaries: ops.Boundaries, live: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        stream, table, *features = rows
        routes = None if current.batch.routes is None else features.pop()
        own = replace(current.batch, boundaries=boundaries, live=live, routes=routes)
        inner = Pass(own, needs_load=current.needs_load)
        inner.layers, inner.rotary_table = current.layers, table
        return [_run_layers(self, stream, inner, dict(enumerate(t.add for t in features)))], inner.loads

    batch = current.batch
    assert current.rotary_table is not None
    # With a row for each token, the features' shape no longer depends on the images.
    spread = [
        ops.select_rows(features, batch.features)
        for features in deepstack[: len(self.layers)]
        if batch.features
    ]
    spread += [] if batch.routes is None else [batch.routes]
    (hidden,), current.loads = runner.run(
        self.layers, blocks, [hidden, current.rotary_table, *spread], batch.boundaries, batch.live
    )
    return hidden


def _embeddings(table: Any, arguments: Arguments, current: Pass) -> Tensor:
    given: Tensor | None = arguments.get("inputs_embeds")
    if given is not None:
        return given if PASS in arguments else current.padding.remove(given)
    # A hook may depend on the rows' width, as the size of NEFTune's noise does.
    is_hooked = hasattr(table, "neftune_noise_alpha") or (current.from_stock_call and runs_user_code(table))
    ids = current.batch.token_ids
    ids = current.padding.place(ids, NO_TOKEN) if is_hooked else ids[None]
    embedded: Tensor = (
        table(ids, packed=True)
        if is_patched(table) and not is_wrapped_since(table)
        else table(ids.clamp_min(0).long()) * (ids >= 0)[..., None]
    )
    return current.peers.scatter(current.padding.remove(embedded) if is_hooked else embedded.squeeze(0))


def _inject(features: Tensor, arguments: Arguments, current: Pass, hidden: Tensor) -> Tensor:
    if current.batch.features is not None:
        return ops.select_rows(features, current.batch.features, base=hidden)
    # A host's own multimodal forward marks the places in its padded rows.
    marked = arguments["visual_pos_masks"]
    index = torch.where(marked, marked.flatten().cumsum(0).view_as(marked) - 1, -1)
    return ops.gather_rows(features, current.padding.pick(index).int(), base=hidden)


def _rope_deltas(current: Pass) -> Tensor:
    """How far each row's next position is from its token count, which transformers' decoding adds."""
    lengths = current.batch.sample_lengths
    rows = current.batch.positions.split(list(lengths), 1)
    return torch.stack([row.max().long() + 1 - length for row, length in zip(rows, lengths, strict=True)])[
        :, None
    ]


def _result(output: Any, hidden: Tensor, arguments: Arguments, current: Pass) -> Any:
    if PASS in arguments:
        return output(last_hidden_state=hidden)
    return output(last_hidden_state=current.padding.restore(hidden), **current.stock_outputs())
