"""A layer, or any part of one, as one call of C++ in each direction. See csrc/layers/spec.h."""

import json
from collections.abc import Sequence
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.ops.function import Function, Gradients, SaveMode
from tigon.ops.library import compute_dtype, kernels
from tigon.ops.segments import Segment, draw_seeds, flatten_unseeded, fp8_of_segments, seed_slots
from tigon.ops.sinks import Sinks

_BLOCKS = ("norm_linear", "attention", "gated_attention", "delta_rule", "linear", "mlp")


class Block(NamedTuple):
    """One block of a layer. Its parameters are its own `weights`, followed by those of its projections."""

    name: str
    spec: dict[str, Any]
    weights: Sequence[Tensor | None] = ()
    projections: Sequence[Sequence[Segment]] = ()


class Recompute(IntEnum):
    """How much of a layer the backward pass recomputes."""

    NONE = 0
    MLP = 1
    PRODUCTS = 2
    LAYER = 3


class SavePolicy(NamedTuple):
    """What one call saves for its backward pass."""

    level: Recompute = Recompute.NONE
    states: bool = False  # whether the delta rule saves its recurrent states
    # These two are for the parts of a layer that torch's checkpointing runs twice. An empty `memo` receives
    # attention's results, and the second run takes them back. That run needs no output either.
    memo: list[Tensor] | None = None
    needs_output: bool = True

    @staticmethod
    def of(mode: SaveMode) -> "SavePolicy":
        level = Recompute.NONE if mode is SaveMode.PRE_ACTIVATION else Recompute.MLP
        return SavePolicy(level, needs_output=mode is not SaveMode.INPUT_NO_OUTPUT)

    @property
    def mlp(self) -> SaveMode:
        if not self.needs_output:
            return SaveMode.INPUT_NO_OUTPUT
        return SaveMode.INPUT if self.level else SaveMode.PRE_ACTIVATION


class LayerBatch(NamedTuple):
    """What a layer reads of its batch, beside the activations."""

    max_seqlen: int = 0
    table: Tensor | None = None
    cu_seqlens: Tensor | None = None
    # The two indices of a `Selection`. If they are given, only those rows go on after the mixer.
    rows: Tensor | None = None
    inverse_rows: Tensor | None = None


class LayerOutputs(NamedTuple):
    y: Tensor
    # If the layer ends before it adds its residual, this is x again. Continue from it, so that its gradient
    # is added inside the norm's kernel.
    residual: Tensor | None
    cached: Tensor | None  # With `fills_cache`: gated attention's keys, or the delta rule's final states.


NO_BATCH, SAVE_ALL = LayerBatch(), SavePolicy()


def projection_spec(segments: Sequence[Segment]) -> dict[str, Any]:
    fp8 = fp8_of_segments(segments)
    return {"segments": len(segments), "recipe": fp8.recipe if fp8 else ""}


class Layer:
    """Blocks that are bound to their parameters, so that a call has next to nothing left to prepare."""

    def __init__(self, *blocks: Block) -> None:
        specs = {block.name: block.spec for block in blocks}
        self.spec = json.dumps(dict.fromkeys(_BLOCKS) | specs)
        self.leaves_residual = "norm_linear" in specs and "linear" not in specs
        self.lora: list[float] = []
        self._parameters: list[Tensor | None] = []
        self._seed_slots: list[int] = []
        self._fp8 = []
        for block in blocks:
            self._parameters += block.weights
            for segments in block.projections:
                tensors, numbers = flatten_unseeded(segments)
                self._seed_slots += seed_slots(segments, len(self._parameters))
                self._parameters += tensors
                self.lora += numbers
                if fp8 := fp8_of_segments(segments):
                    self._fp8.append((fp8, [segment.weight for segment in segments]))

    def __call__(
        self,
        x: Tensor,
        batch: LayerBatch = NO_BATCH,
        saves: SavePolicy = SAVE_ALL,
        *,
        residual: Tensor | None = None,
        fills_cache: bool = False,
    ) -> LayerOutputs:
        """Runs the blocks. A `residual` is for a layer whose last block is `linear`, which adds it."""
        parameters = draw_seeds(self._parameters, self._seed_slots)
        copies = [fp8.copy_of(weights) for fp8, weights in self._fp8]
        options = _options(saves.level, saves.states, saves.needs_output, saves.memo is not None, fills_cache)
        call = _Call(self, options, copies, batch, compute_dtype(x), saves.memo)
        if torch.is_grad_enabled():
            return LayerOutputs(*_Layer.call(call, residual, x, *parameters))
        y, cached, _ = call.forward(x, residual, parameters, [False] * (1 + len(parameters)))
        return LayerOutputs(y, x if self.leaves_residual else None, cached)


@cache
def _options(level: Recompute, states: bool, needs_output: bool, has_memo: bool, fills_cache: bool) -> str:
    options = {
        "recompute": level.name.lower(),
        "saves_states": states,
        "needs_output": needs_output,
        "keeps_attention": has_memo,
        "fills_cache": fills_cache,
    }
    return json.dumps(options)


class _Call(NamedTuple):
    """The arguments of one call that have no gradient."""

    layer: Layer
    options: str
    fp8_copies: list[Tensor | None]
    batch: LayerBatch
    dtype: torch.dtype
    memo: list[Tensor] | None

    def arguments(self, parameters: Sequence[Tensor | None], needs_grad: Sequence[bool]) -> tuple[Any, ...]:
        """The arguments that both operators take. `needs_grad` is for x, and then for each parameter."""
        layer, options, copies, batch, dtype, _ = self
        return layer.spec, options, parameters, layer.lora, copies, batch[1:], batch[0], dtype, needs_grad

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        parameters: Sequence[Tensor | None],
        needs_grad: Sequence[bool],
    ) -> tuple[Tensor, Tensor | None, list[Tensor | None]]:
        """Returns the output, what goes to a cache, and what to save."""
        y, (attention, lse, cached), saved = kernels.layer_forward(
            x, residual, *(self.memo or (None, None)), *self.arguments(parameters, needs_grad)
        )
        if self.memo is not None:
            self.memo[:] = [] if self.memo or attention is None else [attention.detach(), lse]
        return y, cached, saved


class _Layer(Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, residual: Tensor | None, x: Tensor, *parameters: Tensor | None) -> Any:
        y, cached, saved = call.forward(x, residual, parameters, ctx.needs_input_grad[2:])
        ctx.save_for_backward(*parameters, *saved)
        ctx.call, ctx.sinks, ctx.shape = call, Sinks(parameters), x.shape
        if cached is not None:
            ctx.mark_non_differentiable(cached)
        return y, x if call.layer.leaves_residual else None, cached

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_residual: Tensor | None, _: Tensor | None) -> Gradients:
        tensors, needs_grad = ctx.saved_tensors, ctx.needs_input_grad
        sinks, modes, returned = ctx.sinks.open()
        grad_x = kernels.layer_backward(
            grad_y,
            grad_residual,
            tensors[len(modes) :],
            *ctx.call.arguments(tensors[: len(modes)], needs_grad[2:]),
            torch.are_deterministic_algorithms_enabled(),
            sinks,
            modes,
        )
        if grad_x is not None and len(ctx.shape) != 2:
            grad_x = grad_x.view(ctx.shape)
        return None, grad_y if needs_grad[1] else None, grad_x, *returned
