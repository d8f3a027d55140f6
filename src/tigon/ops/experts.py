"""The mixture of experts: the router, and the experts' MLP with its permutation of tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from tigon.ops.fp8.state import Fp8State
from tigon.ops.function import Function, Gradients, SaveMode
from tigon.ops.library import compute_dtype, kernels
from tigon.ops.segments import Adapter, Segment, flatten, fp8_of_segments
from tigon.ops.sinks import Sinks, accumulating
from tigon.ops.wgrad_queue import WgradQueue, present

GROUP_ALIGNMENT = 16  # csrc/kernels/expert_sort/expert_sort.h
SAVED_TENSORS = 4  # csrc/layers/moe/expert_mlp.h


def slots_for(pairs: int, experts: int) -> int:
    return (pairs + (experts + 1) * (GROUP_ALIGNMENT - 1)) // GROUP_ALIGNMENT * GROUP_ALIGNMENT


class Routing(NamedTuple):
    experts: Tensor  # int32 [tokens, top_k]
    weights: Tensor  # fp32 [tokens, top_k]
    load: Tensor  # fp32 [2, experts] if asked for: each expert's token count and summed probability


class Choices(NamedTuple):
    experts: Tensor  # int32 [tokens, top_k]
    weights: Tensor
    first: int = 0  # The number in `experts` that stands for the executor's first expert.
    pairs: int | None = None  # At most this many choices fall on the executor's experts.


class ExpertExecutor(Protocol):
    """The forward and backward pass of a set of experts, outside autograd.

    `forward` returns its result and a small memo for `backward`. If `saved` is given, it appends the large
    tensors that `backward` would otherwise recompute.
    """

    def forward(
        self, x: Tensor, choices: Choices, residual: Tensor | None, saved: list[Tensor] | None
    ) -> tuple[Tensor, Any]: ...

    def backward(
        self, memo: Any, x: Tensor, grad_y: Tensor, saved: Iterator[Tensor] | None
    ) -> Sequence[Tensor]:
        """Returns the gradients of x and of the routing weights."""

    def deferred_wgrad(self) -> AbstractContextManager[None]:
        """The backward passes in this context may defer their wgrad GEMMs, to run as one at its end."""


# A dispatcher extends the executor of one rank's experts to the experts of all ranks.
TokenDispatcher = Callable[[ExpertExecutor], ExpertExecutor]


def route(
    logits: Tensor,
    top_k: int,
    *,
    normalize: bool,
    valid: Tensor | None = None,
    needs_load: bool = False,
    replayed: Tensor | None = None,
) -> Routing:
    """Chooses each token's top-k experts and their weights.

    Padding rows choose no expert. `valid` is int32, and holds the number of rows before the padding or a flag
    for each row. A row whose `replayed` entries are all experts chooses those again, with the weights that
    the logits now give them.
    """
    return Routing(*_Route.call(logits, valid, top_k, normalize, needs_load, replayed))


def experts(
    x: Tensor,
    chosen: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    *,
    residual: Tensor | None = None,
    first_expert: int = 0,
    dispatcher: TokenDispatcher | None = None,
    adapters: tuple[Adapter | None, Adapter | None] = (None, None),
    save: SaveMode = SaveMode.PRE_ACTIVATION,
    fp8: Fp8State | None = None,
) -> Tensor:
    """Returns residual + the weighted sum of the chosen SwiGLU experts' outputs.

    `gate_up` [E, 2F, D] and `down` [E, D, F] hold the experts from `first_expert` on. Any other choice adds
    nothing, unless `dispatcher` finds its expert on another rank.
    """
    segments = [Segment(gate_up, None, adapters[0], fp8), Segment(down, None, adapters[1], fp8)]
    parameters, lora = flatten(segments)
    fp8 = fp8_of_segments(segments)
    operands = (lora, fp8.recipe, [fp8.copy_of([gate_up]), fp8.copy_of([down])]) if fp8 else (lora, "", [])
    trains_down = torch.is_grad_enabled() and down.requires_grad

    def make_executor(tensors: Sequence[Any], *sinks: Any) -> ExpertExecutor:
        wgrads = fp8.wgrads if fp8 else WgradQueue()
        local = _LocalExperts(_Parameters(tensors, *operands), trains_down, wgrads, *sinks)
        return dispatcher(local) if dispatcher else local

    if save is SaveMode.PRE_ACTIVATION and not torch.is_grad_enabled():
        save = SaveMode.INPUT
    settings = (chosen, first_expert, make_executor, save)
    return cast(Tensor, _Experts.call(x.to(compute_dtype(x)), residual, weights, settings, *parameters))


class _Route(Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        valid: Tensor | None,
        top_k: int,
        normalize: bool,
        needs_load: bool,
        replayed: Tensor | None,
    ) -> Any:
        chosen, weights, load = kernels.route_forward(logits, valid, top_k, normalize, needs_load, replayed)
        ctx.save_for_backward(logits, chosen, weights)
        ctx.normalize, ctx.has_load = normalize, needs_load
        return chosen, weights, load

    @staticmethod
    def backward(ctx: Any, _: Tensor, grad_weights: Tensor, grad_load: Tensor) -> Gradients:
        grad_logits = kernels.route_backward(
            *ctx.saved_tensors, grad_weights, grad_load if ctx.has_load else None, ctx.normalize
        )
        return grad_logits, None, None, None, None, None


class _Parameters(NamedTuple):
    """The arguments that describe the two projections to the experts' operators."""

    tensors: Sequence[Any]
    lora: list[float]
    recipe: str  # The FP8 recipe, which is empty if the projections run in the input's dtype.
    fp8_copies: Sequence[Tensor | None]


@dataclass
class _LocalExperts:
    """The executor of this rank's experts. Each backward pass adds to the gradients of the one before."""

    parameters: _Parameters
    trains_down: bool
    wgrads: WgradQueue
    sinks: Sequence[Tensor] = ()
    modes: Sequence[int] = ()

    def forward(
        self, x: Tensor, choices: Choices, residual: Tensor | None, saved: list[Tensor] | None
    ) -> tuple[Tensor, Any]:
        memo = choices.weights, self._plan(choices)
        y, *to_save = kernels.experts_forward(
            x, residual, *memo, *self.parameters, saved is not None, self.trains_down
        )
        if saved is not None:
            saved += to_save
        return y, memo

    def backward(
        self, memo: Any, x: Tensor, grad_y: Tensor, saved: Iterator[Tensor] | None
    ) -> Sequence[Tensor]:
        modes, self.modes = self.modes, accumulating(self.modes)
        own = list(map(present, islice(saved or (), SAVED_TENSORS)))
        grad_x, grad_weights, *deferred = kernels.experts_backward(
            grad_y, x, own, *memo, *self.parameters, self.sinks, modes, self.wgrads.defers
        )
        if self.wgrads.defers:
            activation = own[1] if own else None
            self.wgrads.add(
                deferred, memo[1], self.sinks, modes, x=x, grad_y=grad_y, fp8_activation=activation
            )
        return grad_x, grad_weights

    def deferred_wgrad(self) -> AbstractContextManager[None]:
        return self.wgrads.opened()

    def _plan(self, choices: Choices) -> Sequence[Tensor]:
        count = self.parameters.tensors[0].shape[0]
        plan: Sequence[Tensor] = kernels.sort_by_expert(choices.experts, choices.first, count)
        if choices.pairs is None:
            return plan
        slots = slots_for(choices.pairs, count)
        return (*plan[:2], plan[2][:slots], plan[3][:slots], plan[4])


class _Experts(Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weights: Tensor,
        settings: tuple[Any, ...],
        *parameters: Tensor | None,
    ) -> Any:
        chosen, first, ctx.make_executor, save = settings
        saved: list[Tensor] | None = (
            [] if save is SaveMode.PRE_ACTIVATION and any(ctx.needs_input_grad) else None
        )
        y = x
        if save is not SaveMode.INPUT_NO_OUTPUT:
            executor = ctx.make_executor(parameters)
            y, ctx.memo = executor.forward(x, Choices(chosen, weights.detach(), first), residual, saved)
        ctx.save_for_backward(x, *parameters, *(saved or ()))
        ctx.sinks, ctx.count = Sinks(parameters), len(parameters)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, *rest = ctx.saved_tensors
        parameters, saved = rest[: ctx.count], rest[ctx.count :]
        sinks, modes, returned = ctx.sinks.open()
        executor = ctx.make_executor(parameters, sinks, modes)
        grad_x, grad_weights = executor.backward(ctx.memo, x, grad_y, iter(saved) if saved else None)
        grad_residual = grad_y if ctx.needs_input_grad[1] else None
        return grad_x.view_as(x), grad_residual, grad_weights, None, *returned
