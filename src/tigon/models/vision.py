"""The forward passes of the vision tower, its blocks and its mergers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tigon import ops
from tigon.models.batch import Patches, place_patches
from tigon.models.parts import activate_project, feed_forward, normalize, normalize_project, project
from tigon.models.passes import PASS, Arguments, setting
from tigon.models.patch.guards import check_attention_function, check_vision_block, require_no_arguments
from tigon.models.patch.modules import is_fusable, is_stock_function, shaped_output, weight_of
from tigon.models.patch.transformers_compat import stock_output, vision_rotary_of
from tigon.models.recompute import RecomputePolicy, SavePolicy
from tigon.models.trace_ranges import Part, marked
from tigon.ops.library import compute_dtype, kernels


class Frames:
    """What a block needs beside its input. A plain class, for the reason that Pass is."""

    def __init__(
        self, boundaries: ops.Boundaries, table: Tensor, holding: RecomputePolicy, from_stock_call: bool
    ) -> None:
        self.boundaries = boundaries
        self.rotation = ops.Rotation(table)
        self.holding = holding
        self.from_stock_call = from_stock_call


def vision_tower(self: Any, arguments: Arguments) -> Any:
    pixels = arguments["hidden_states"]
    if from_stock_call := PASS not in arguments or arguments[PASS].from_stock_call:
        check_attention_function(self.config)
    patches: Patches = (
        arguments[PASS].batch.patches
        if PASS in arguments
        else place_patches(pixels, arguments["grid_thw"], self.config).to(pixels.device)
    )
    hidden = _embed(self, pixels, patches)
    records = torch.is_grad_enabled()
    if self.gradient_checkpointing and not hidden.requires_grad and records:
        # Checkpointing saves even a frozen block's input, and the reentrant kind drops a block's gradients
        # unless that input needs one.
        records = any(parameter.requires_grad for parameter in self.blocks.parameters())
        hidden.requires_grad_(records)
    holding = arguments[PASS].holding if PASS in arguments else RecomputePolicy()
    keeps_all = PASS not in arguments and bool(setting(arguments, self.config, "output_hidden_states"))
    taps = list(getattr(self, "deepstack_visual_indexes", ()))
    kept = [
        index
        for index in range(len(self.blocks))
        if keeps_all or index in taps or index + 1 == len(self.blocks)
    ]

    def blocks(
        rows: Sequence[Tensor], boundaries: ops.Boundaries, _: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        stream, frames, outputs = rows[0], Frames(boundaries, rows[1], holding, from_stock_call), []
        for index, block in enumerate(self.blocks):
            with torch.set_grad_enabled(records):
                stream = block(stream, frames=frames)
            if index in kept:
                outputs.append(stream)
        return outputs, []

    rotary = vision_rotary_of(self) if from_stock_call else None
    rows = [hidden, self.tigon_rotary.table(patches.positions, rotary)]
    runner = arguments[PASS].runner if PASS in arguments else None
    if runner is not None and runner.wants(self.blocks, len(hidden)):
        states, _ = runner.run(self.blocks, blocks, rows, patches.frames)
    else:
        states, _ = blocks(rows, patches.frames, None)
    deepstack = [
        self.deepstack_merger_list[taps.index(index)](state)
        for index, state in zip(kept, states, strict=True)
        if index in taps
    ]
    outputs = {
        "last_hidden_state": states[-1],
        "pooler_output": self.merger(states[-1]),
        "hidden_states": (hidden, *states) if keeps_all else None,
    }
    if not hasattr(self, "deepstack_merger_list"):
        return stock_output(self, "BaseModelOutputWithPooling")(**outputs)
    return stock_output(self, "BaseModelOutputWithDeepstackFeatures")(**outputs, deepstack_features=deepstack)


def vision_block(
    self: Any, hidden_states: Tensor, *stock: Any, frames: Frames | None = None, **named: Any
) -> Any:
    if frames is None:
        return type(self).forward(self, hidden_states, *stock, **named)
    if frames.from_stock_call:
        require_no_arguments(self, stock, named)
        check_vision_block(self)
    return frames.holding.run(self, partial(_vision_block, self, frames), hidden_states)


@marked(Part.VISION)
def _vision_block(self: Any, frames: Frames, hidden: Tensor, keeping: SavePolicy) -> Tensor:
    attention, heads = self.attn, self.attn.num_heads
    qkv, stream = normalize_project(hidden, self.norm1, [attention.qkv])
    mixed = ops.attention(
        qkv,
        frames.boundaries,
        heads=heads,
        kv_heads=heads,
        causal=False,
        rotation=frames.rotation,
        scale=attention.scaling,
        memo=keeping.attention_memo,
    )
    stream = project(mixed, attention.proj, residual=stream)
    mlp = self.mlp
    return feed_forward(stream, self.norm2, [mlp.linear_fc1], mlp.act_fn, mlp.linear_fc2, keeping.mlp)


def patch_merger(self: Any, x: Tensor) -> Tensor:
    if not is_stock_function(type(self).forward):
        return type(self).forward(self, x)  # type: ignore[no-any-return]
    normed = normalize(x.view(-1, self.hidden_size) if self.use_postshuffle_norm else x, self.norm)
    wide = project(normed.view(-1, self.hidden_size), self.linear_fc1)
    return activate_project(wide, self.act_fn, self.linear_fc2, is_gated=False)


def patch_projection(self: Any, input: Tensor) -> Tensor:
    """Its stride is its size, so the convolution is one matrix product."""
    if input.shape[2:] != self.kernel_size or not _is_matrix_product(self):
        return nn.Conv3d.forward(self, input)
    rows = ops.linear(input.flatten(1), [ops.Segment(weight_of(self), self.bias)])
    return shaped_output(rows, *rows.shape, 1, 1, 1)


def _is_matrix_product(convolution: Any) -> bool:
    return isinstance(convolution, nn.Conv3d) and convolution.padding == (0, 0, 0) and convolution.groups == 1


def _is_plain_table(table: Any) -> bool:
    return (
        type(table) is nn.Embedding
        and table.padding_idx is None
        and not (table.max_norm or table.scale_grad_by_freq)
    )


def _as_floats(tower: Any, pixels: Tensor, patches: Patches, dtype: torch.dtype) -> Tensor:
    if (scale := patches.scale) is None:
        return pixels.to(dtype)
    frames, side = tower.config.temporal_patch_size, tower.config.patch_size
    floats: Tensor = kernels.normalize_pixels(
        pixels.contiguous(), scale.means, scale.deviations, frames, side, dtype
    )
    return floats


def _embed(tower: Any, pixels: Tensor, patches: Patches) -> Tensor:
    convolution: Any = getattr(tower.patch_embed, "proj", None)
    if is_fusable(tower.patch_embed) and _is_matrix_product(convolution) and is_fusable(convolution):
        weight = weight_of(convolution)
        floats = _as_floats(tower, pixels, patches, compute_dtype(weight))
        hidden = ops.linear(floats, [ops.Segment(weight, convolution.bias)])
    else:
        hidden = tower.patch_embed(
            pixels if patches.scale is None else _as_floats(tower, pixels, patches, torch.float32)
        )
    if is_fusable(tower.pos_embed) and _is_plain_table(tower.pos_embed):
        return ops.gather_rows(weight_of(tower.pos_embed), patches.taps, weights=patches.weights, base=hidden)
    places: Tensor = (tower.pos_embed(patches.taps.long()) * patches.weights[..., None]).sum(1)
    return hidden + places.to(hidden.dtype)
