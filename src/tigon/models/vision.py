"""The forward passes of the vision tower, its blocks and its mergers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tigon import ops
from tigon.models.batch import Patches, place_patches
from tigon.models.families import PLAIN_ACTIVATIONS
from tigon.models.holding import Holding, Keeping
from tigon.models.marks import Part, marked
from tigon.models.modules import is_fusable, require_no_hooks, shaped_output, weight_of
from tigon.models.parts import feed_forward, normalize, normalize_project, project
from tigon.models.passes import PASS, Arguments
from tigon.models.releases import stock_output
from tigon.ops.library import compute_dtype, kernels


class Frames:
    """What a block needs beside its input. A plain class, for the reason that Pass is."""

    def __init__(self, boundaries: ops.Boundaries, table: Tensor, holding: Holding) -> None:
        self.boundaries = boundaries
        self.rotation = ops.Rotation(table)
        self.holding = holding


def vision_tower(self: Any, arguments: Arguments) -> Any:
    pixels = arguments["hidden_states"]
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
    holding = arguments[PASS].holding if PASS in arguments else Holding()
    keeps_all = bool(arguments.get("output_hidden_states"))
    taps = list(getattr(self, "deepstack_visual_indexes", ()))
    kept = [
        index
        for index in range(len(self.blocks))
        if keeps_all or index in taps or index + 1 == len(self.blocks)
    ]

    def blocks(
        rows: Sequence[Tensor], boundaries: ops.Boundaries, _: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        stream, frames, outputs = rows[0], Frames(boundaries, rows[1], holding), []
        for index, block in enumerate(self.blocks):
            with torch.set_grad_enabled(records):
                stream = block(stream, frames=frames)
            if index in kept:
                outputs.append(stream)
        return outputs, []

    rows = [hidden, self.tigon_rotary.table(patches.positions)]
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
    require_no_hooks(self, "attn", "mlp")
    return frames.holding.run(self, partial(_vision_block, self, frames), hidden_states)


@marked(Part.VISION)
def _vision_block(self: Any, frames: Frames, hidden: Tensor, keeping: Keeping) -> Tensor:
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
    kind = PLAIN_ACTIVATIONS[attention.config.hidden_act]
    return feed_forward(stream, self.norm2, [self.mlp.linear_fc1], kind, self.mlp.linear_fc2, keeping.mlp)


def patch_merger(self: Any, x: Tensor) -> Tensor:
    normed = normalize(x.view(-1, self.hidden_size) if self.use_postshuffle_norm else x, self.norm)
    return project(
        project(normed.view(-1, self.hidden_size), self.linear_fc1), self.linear_fc2, before="gelu_erf"
    )


def patch_projection(self: Any, input: Tensor) -> Tensor:
    """Its stride is its size, so the convolution is one matrix product."""
    if input.shape[2:] != self.kernel_size:
        return nn.Conv3d.forward(self, input)
    rows = ops.linear(input.flatten(1), [ops.Segment(weight_of(self), self.bias)])
    return shaped_output(rows, *rows.shape, 1, 1, 1)


def _as_floats(tower: Any, pixels: Tensor, patches: Patches, dtype: torch.dtype) -> Tensor:
    if (scale := patches.scale) is None:
        return pixels.to(dtype)
    frames, side = tower.config.temporal_patch_size, tower.config.patch_size
    floats: Tensor = kernels.normalize_pixels(
        pixels.contiguous(), scale.means, scale.deviations, frames, side, dtype
    )
    return floats


def _embed(tower: Any, pixels: Tensor, patches: Patches) -> Tensor:
    convolution = tower.patch_embed.proj
    if is_fusable(tower.patch_embed) and is_fusable(convolution):
        weight = weight_of(convolution)
        floats = _as_floats(tower, pixels, patches, compute_dtype(weight))
        hidden = ops.linear(floats, [ops.Segment(weight, convolution.bias)])
    else:
        hidden = tower.patch_embed(
            pixels if patches.scale is None else _as_floats(tower, pixels, patches, torch.float32)
        )
    if is_fusable(tower.pos_embed):
        return ops.gather_rows(weight_of(tower.pos_embed), patches.taps, weights=patches.weights, base=hidden)
    places: Tensor = (tower.pos_embed(patches.taps.long()) * patches.weights[..., None]).sum(1)
    return hidden + places.to(hidden.dtype)
