"""A layer, or any part of one, as one call of C++ in each direction. See csrc/layers/spec.h."""

import json
from collections.abc import Sequence
from enum import IntEnum
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.ops.execution import ExecutionMode, execution_mode
from tigon.ops.function import Function, Gradients, SaveMode
from tigon.ops.library import compute_dtype, kernels
from tigon.ops.segments import (
    TENSORS_PER_SEGMENT,
    Segment,
    draw_seeds,
    flatten_unseeded,
    fp8_of_segments,
    seed_slots,
)
from tigon.ops.sinks import Sinks
from tigon.ops.wgrad_queue import WgradQueue

_BLOCKS = ("norm_linear", "attention", "gated_attention", "delta_rule", "linear", "mlp", "moe")
_PLAN_TENSORS = 5  # csrc/layers/moe/routing.h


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
    states: bool = False  # whether the delta rule saves its states, and a QK-norm its rotated result
    inputs: bool = False  # whether the dense blocks save their norms' and activations' outputs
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
    # These three are for the rows that reach the router. `ops.route` describes the first two.
    valid_rows: Tensor | None = None
    replayed: Tensor | None = None
    router_bias: Tensor | None = None
    # The indices of a `Forest`. If they are given, `cu_seqlens` counts tokens, and all else rows.
    forest: tuple[Tensor, ...] = ()

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        return (*self[1:-1], *self.forest)


class LayerOutputs(NamedTuple):
    y: Tensor
    # If the layer ends before it adds its residual, this is x again. Continue from it, so that its gradient
    # is added inside the norm's kernel.
    residual: Tensor | None
    cached: Tensor | None  # With `fills_cache`: gated attention's keys, or the delta rule's final states.
    # With `returns_routing`: the router's logits, its load for the balance loss, and each token's experts.
    logits: Tensor | None = None
    load: Tensor | None = None
    chosen: Tensor | None = None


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
        # The experts are a layer's last two projections. In FP8, they may defer their wgrad GEMMs.
        self.experts_fp8 = blocks[-1].projections[-1][0].fp8 if "moe" in specs else None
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
        returns_routing: bool = False,
    ) -> LayerOutputs:
        """Runs the blocks. A `residual` is for a layer whose last block is `linear`, which adds it."""
        parameters = draw_seeds(self._parameters, self._seed_slots)
        copies = [fp8.copy_of(weights) for fp8, weights in self._fp8]
        level, states, inputs, memo, needs_output = saves
        flags = states, inputs, needs_output, memo is not None, fills_cache, returns_routing
        options = _options(level, execution_mode(), *flags)
        call = _Call(self, options, copies, batch, compute_dtype(x), memo, returns_routing)
        if not torch.is_grad_enabled():
            return call.forward(x, residual, parameters, [False] * (1 + len(parameters)))[0]
        sinks = Sinks(parameters)
        if not sinks.are_all_buffers:
            return LayerOutputs(*_Layer.call(call, sinks, None, residual, x, *parameters))
        # Autograd spends microseconds on each input, even if that gets no gradient. So it sees one trained
        # parameter, which is enough to make it run the backward pass.
        return LayerOutputs(
            *_Layer.call(call, sinks, parameters, residual, x, parameters[sinks.trains.index(True)])
        )


@cache
def _options(level: Recompute, mode: ExecutionMode, *flags: bool) -> str:
    names = (
        "saves_states",
        "saves_inputs",
        "needs_output",
        "keeps_attention",
        "fills_cache",
        "returns_router_load",
    )
    return json.dumps({"recompute": level.name.lower(), "mode": mode, **dict(zip(names, flags, strict=True))})


class _Call(NamedTuple):
    """The arguments of one call that have no gradient."""

    layer: Layer
    options: str
    fp8_copies: list[Tensor | None]
    batch: LayerBatch
    dtype: torch.dtype
    memo: list[Tensor] | None
    returns_routing: bool

    def arguments(self, parameters: Sequence[Tensor | None], needs_grad: Sequence[bool]) -> tuple[Any, ...]:
        """The arguments that both operators take. `needs_grad` is for x, and then for each parameter."""
        layer, options, copies, batch, dtype, _, _ = self
        return (
            layer.spec,
            options,
            parameters,
            layer.lora,
            copies,
            batch.tensors,
            batch.max_seqlen,
            dtype,
            needs_grad,
        )

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None,
        parameters: Sequence[Tensor | None],
        needs_grad: Sequence[bool],
    ) -> tuple[LayerOutputs, list[Tensor | None]]:
        """Returns the outputs, and what to save."""
        y, (attention, lse, cached, *routing), saved = kernels.layer_forward(
            x, residual, *(self.memo or (None, None)), *self.arguments(parameters, needs_grad)
        )
        if self.memo is not None:
            self.memo[:] = [] if self.memo or attention is None else [attention.detach(), lse]
        residual = x if self.layer.leaves_residual else None
        return LayerOutputs(y, residual, cached, *(routing if self.returns_routing else ())), saved


class _Layer(Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: _Call,
        sinks: Sinks,
        untracked: Sequence[Tensor | None] | None,
        residual: Tensor | None,
        x: Tensor,
        *tracked: Tensor | None,
    ) -> Any:
        """The parameters are `untracked` if that is given, and otherwise `tracked`."""
        needs_grad = [x.requires_grad, *sinks.trains]
        outputs, saved = call.forward(x, residual, untracked or tracked, needs_grad)
        ctx.save_for_backward(*tracked, *saved)
        ctx.state = call, sinks, untracked, len(tracked), needs_grad, x.shape
        if outputs.cached is not None:
            ctx.mark_non_differentiable(outputs.cached)
        if call.returns_routing:
            # Few losses read the logits, so their gradient is usually absent, and zeros would be wasted.
            ctx.set_materialize_grads(False)
            ctx.zeros = partial(torch.zeros, outputs.y.shape, dtype=x.dtype, device=x.device)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Gradients:
        call, all_sinks, untracked, tracked, needs_grad, shape = ctx.state
        grad, tensors, fp8 = LayerOutputs(*gradients), ctx.saved_tensors, call.layer.experts_fp8
        sinks, modes, returned = all_sinks.open()
        grad_x, deferred = kernels.layer_backward(
            ctx.zeros() if grad.y is None else grad.y,
            grad.residual,
            grad.logits,
            grad.load,
            tensors[tracked:],
            *call.arguments(untracked or tensors[:tracked], needs_grad),
            torch.are_deterministic_algorithms_enabled(),
            fp8 is not None and fp8.wgrads.defers,
            sinks,
            modes,
        )
        if deferred:
            _defer(fp8.wgrads, deferred, sinks, modes)
        if grad_x is not None and len(shape) != 2:
            grad_x = grad_x.view(shape)
        return None, None, None, grad.y if ctx.needs_input_grad[3] else None, grad_x, *returned[:tracked]


def _defer(wgrads: WgradQueue, deferred: list[Any], sinks: list[Tensor], modes: list[int]) -> None:
    """Queues the experts' wgrad GEMMs."""
    activation, *rest = deferred
    first = len(modes) - 2 * TENSORS_PER_SEGMENT
    own_sinks = sinks[sum(map(bool, modes[:first])) :]
    wgrads.add(
        rest[_PLAN_TENSORS:], rest[:_PLAN_TENSORS], own_sinks, modes[first:], fp8_activation=activation
    )
