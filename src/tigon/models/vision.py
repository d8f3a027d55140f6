"""The forward passes of the vision tower, its blocks and its mergers."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tigon import ops
from tigon.models.batch import Patches, place_patches
from tigon.models.binding import Bindings
from tigon.models.passes import PASS, Arguments, Opaque, Pass, PassContext
from tigon.models.patch.adapters import active_copy
from tigon.models.patch.guards import check_attention_function, check_vision_block, require_no_arguments
from tigon.models.patch.modules import is_fusable, is_stock_function, shaped_output, weight_of
from tigon.models.patch.stock_call import setting
from tigon.models.patch.transformers_compat import stock_output, vision_rotary_of
from tigon.models.projections import (
    activate_project,
    bind_linear,
    bind_mlp,
    bind_norm_linear,
    feed_forward,
    joined,
    normalize,
    normalize_project,
    project,
)
from tigon.models.recompute import RecomputePolicy
from tigon.models.spec import ModelSpec, Tower
from tigon.models.trace_ranges import Part, marked
from tigon.ops.attention import attention_block
from tigon.ops.layer import SavePolicy
from tigon.ops.library import compute_dtype, kernels


class VisionPass(Opaque):
    """What a vision block needs beside its input."""

    frames: ops.Boundaries  # Patches attend only within their frame.
    rotation: ops.Rotation
    recompute: RecomputePolicy
    from_stock_call: bool


def vision_tower(self: Any, spec: ModelSpec, arguments: Arguments) -> Any:
    """The tower's `forward`: the patch embedding, the blocks and the mergers."""
    names, pixels = spec.tower, arguments["hidden_states"]
    assert names is not None
    current: Pass | None = arguments.get(PASS)
    if from_stock_call := current is None or current.stock is not None:
        check_attention_function(self.config)
    keeps_all = current is None and bool(setting(arguments, self.config, "output_hidden_states"))
    deepstack_blocks = list(self.deepstack_visual_indexes) if names.deepstack_mergers else []
    depth = len(getattr(self, names.blocks))
    kept = [i for i in range(depth) if keeps_all or i in deepstack_blocks or i + 1 == depth]
    context = PassContext() if current is None else current.context
    run = partial(_run_blocks, self, names, context, kept, from_stock_call)
    if current is None:
        patches = place_patches(pixels, arguments["grid_thw"], self.config).to(pixels.device)
        states = run(hidden := _embed(self, names, patches), patches)
    else:
        assert current.batch.patches is not None
        patches = replace(current.batch.patches, pixels=pixels)  # A wrapper may have cast them.
        states = context.tower_cache.states(self, patches, lambda some: run(_embed(self, names, some), some))
    mergers = getattr(self, names.deepstack_mergers) if names.deepstack_mergers else ()
    deepstack = [
        mergers[deepstack_blocks.index(index)](state)
        for index, state in zip(kept, states, strict=True)
        if index in deepstack_blocks
    ]
    outputs = {
        "last_hidden_state": states[-1],
        "pooler_output": getattr(self, names.merger)(states[-1]),
        "hidden_states": (hidden, *states) if keeps_all else None,
    }
    if names.deepstack_mergers is None:
        return stock_output(self, "BaseModelOutputWithPooling")(**outputs)
    return stock_output(self, "BaseModelOutputWithDeepstackFeatures")(**outputs, deepstack_features=deepstack)


def _run_blocks(
    self: Any,
    names: Tower,
    context: PassContext,
    kept: Sequence[int],
    from_stock_call: bool,
    hidden: Tensor,
    patches: Patches,
) -> list[Tensor]:
    """Returns the outputs of the blocks whose indices are `kept`."""
    stack, needs_grad, recompute = getattr(self, names.blocks), torch.is_grad_enabled(), context.recompute
    if self.gradient_checkpointing and not hidden.requires_grad and needs_grad:
        # Checkpointing saves even a frozen block's input, and the reentrant kind drops a block's gradients
        # unless that input needs one.
        needs_grad = any(parameter.requires_grad for parameter in stack.parameters())
        hidden.requires_grad_(needs_grad)

    def blocks(
        rows: Sequence[Tensor], boundaries: ops.Boundaries, _: Tensor | None
    ) -> tuple[list[Tensor], list[Tensor]]:
        residual, outputs = rows[0], []
        vision_pass = VisionPass(boundaries, ops.Rotation(rows[1]), recompute, from_stock_call)
        for index, block in enumerate(stack):
            with torch.set_grad_enabled(needs_grad):
                residual = block(residual, vision_pass=vision_pass)
            if index in kept:
                outputs.append(residual)
        return outputs, []

    rotary = vision_rotary_of(self) if from_stock_call else None
    rows = [hidden, self.tigon_rotary.table(patches.positions, rotary)]
    if context.runner is not None and context.runner.wants(stack, len(hidden)):
        return context.runner.run(stack, blocks, rows, patches.frames)[0]
    return blocks(rows, patches.frames, None)[0]


def vision_block(
    self: Any,
    hidden_states: Tensor,
    *stock: Any,
    bindings: Bindings[ops.Layer | None],
    vision_pass: VisionPass | None = None,
    **named: Any,
) -> Any:
    """A vision block's `forward`."""
    if vision_pass is None:
        return type(self).forward(self, hidden_states, *stock, **named)
    if is_stock_call := vision_pass.from_stock_call:
        require_no_arguments(self, stock, named)
    if whole := bindings.get(self, is_stock_call, _bind, is_stock_call):
        batch = vision_pass.frames.with_table(vision_pass.rotation.table)
        return vision_pass.recompute.run_whole(self, whole, hidden_states, batch).y
    return vision_pass.recompute.run_in_parts(self, partial(_in_parts, self, vision_pass), hidden_states)


def _bind(self: Any, is_stock_call: bool) -> ops.Layer | None:
    """The block as one call, or None if one of its modules has to be called."""
    if is_stock_call:
        check_vision_block(self)
    attention, mlp, heads = self.attn, self.mlp, self.attn.num_heads
    return joined(
        bind_norm_linear(self.norm1, [attention.qkv]),
        attention_block(heads, heads, ops.Rotation(None), attention.scaling, causal=False),
        bind_linear(attention.proj),
        bind_mlp(self.norm2, [mlp.linear_fc1], mlp.act_fn, mlp.linear_fc2),
    )


@marked(Part.VISION)
def _in_parts(self: Any, current: VisionPass, hidden: Tensor, saves: SavePolicy) -> Tensor:
    attention, heads = self.attn, self.attn.num_heads
    qkv, residual = normalize_project(hidden, self.norm1, [attention.qkv])
    mixed = ops.attention(
        qkv,
        current.frames,
        heads=heads,
        kv_heads=heads,
        causal=False,
        rotation=current.rotation,
        scale=attention.scaling,
        memo=saves.memo,
    )
    residual = project(mixed, attention.proj, residual=residual)
    mlp = self.mlp
    return feed_forward(residual, self.norm2, [mlp.linear_fc1], mlp.act_fn, mlp.linear_fc2, saves)


def patch_merger(self: Any, x: Tensor) -> Tensor:
    """A merger's `forward`, which turns each square of neighbouring patches into one token."""
    if not is_stock_function(type(self).forward):
        return type(self).forward(self, x)  # type: ignore[no-any-return]
    normed = normalize(x.view(-1, self.hidden_size) if self.use_postshuffle_norm else x, self.norm)
    wide = project(normed.view(-1, self.hidden_size), self.linear_fc1)
    return activate_project(wide, self.act_fn, self.linear_fc2, is_gated=False)


def patch_projection(self: Any, input: Tensor) -> Tensor:
    """The patch convolution's `forward`. Its stride equals its kernel size, so it is one GEMM."""
    if input.shape[2:] != self.kernel_size or not _is_gemm(self):
        return nn.Conv3d.forward(self, input)
    rows = ops.linear(input.flatten(1), [ops.Segment(weight_of(self), self.bias)])
    return shaped_output(rows, *rows.shape, 1, 1, 1)


def _is_gemm(convolution: Any) -> bool:
    return isinstance(convolution, nn.Conv3d) and convolution.padding == (0, 0, 0) and convolution.groups == 1


def _is_plain_table(table: Any) -> bool:
    return (
        type(table) is nn.Embedding
        and table.padding_idx is None
        and not (table.max_norm or table.scale_grad_by_freq)
    )


def _as_floats(tower: Any, patches: Patches, dtype: torch.dtype) -> Tensor:
    if (scale := patches.scale) is None:
        return patches.pixels.to(dtype)
    frames, side = tower.config.temporal_patch_size, tower.config.patch_size
    floats: Tensor = kernels.normalize_pixels(
        patches.pixels.contiguous(), scale.means, scale.deviations, frames, side, dtype
    )
    return floats


def _embed(tower: Any, names: Tower, patches: Patches) -> Tensor:
    """The patches' embeddings plus their interpolated position embeddings."""
    embedding, table = getattr(tower, names.patch_embedding), getattr(tower, names.position_table)
    convolution, table = active_copy(getattr(embedding, "proj", None)), active_copy(table)
    if is_fusable(embedding) and _is_gemm(convolution) and is_fusable(convolution):
        weight = weight_of(convolution)
        floats = _as_floats(tower, patches, compute_dtype(weight))
        hidden = ops.linear(floats, [ops.Segment(weight, convolution.bias)])
    else:
        hidden = embedding(
            patches.pixels if patches.scale is None else _as_floats(tower, patches, torch.float32)
        )
    if is_fusable(table) and _is_plain_table(table):
        return ops.gather_rows(weight_of(table), patches.taps, weights=patches.weights, base=hidden)
    positions: Tensor = (table(patches.taps.long()) * patches.weights[..., None]).sum(1)
    return hidden + positions.to(hidden.dtype)
