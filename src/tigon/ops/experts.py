"""The mixture of experts: the router, and the experts' MLP with its permutation of tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from tigon.ops.fp8.functions import Weights
from tigon.ops.fp8.state import ExpertWgrad, Fp8State
from tigon.ops.function import Function, Gradients, SaveMode
from tigon.ops.library import compute_dtype, kernels
from tigon.ops.segments import TENSORS_PER_SEGMENT, Adapter, Segment, flatten
from tigon.ops.sinks import Sinks, accumulates, accumulating, skipping

GROUP_ALIGNMENT = 16  # csrc/kernels/expert_sort/expert_sort.h
_WEIGHT_COUNT = 2  # gate_up and down
_FP8_SAVED = 4  # The number of tensors that csrc/layers/fp8/experts.cpp saves in a forward pass.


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
    make_executor = (
        partial(_Fp8LocalExperts, fp8, [Weights.of([each]) for each in segments]) if fp8 else _LocalExperts
    )
    if save is SaveMode.PRE_ACTIVATION and not torch.is_grad_enabled():
        save = SaveMode.INPUT
    settings = (chosen, first_expert, dispatcher or (lambda local: local), make_executor, lora, save)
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


class _LocalExperts:
    """The executor of this rank's experts. Each backward pass adds to the gradients of the one before."""

    def __init__(
        self,
        parameters: Sequence[Any],
        lora: list[float],
        sinks: Sequence[Tensor] = (),
        modes: Sequence[int] = (),
    ) -> None:
        self._parameters, self._lora, self._sinks, self._modes = parameters, lora, sinks, modes
        self._deferred: list[Tensor] | None = None

    def forward(
        self, x: Tensor, choices: Choices, residual: Tensor | None, saved: list[Tensor] | None
    ) -> tuple[Tensor, Any]:
        plan = self._plan(choices)
        y, pre_activation = kernels.experts_forward(
            x, residual, choices.weights, plan, self._parameters, self._lora, saved is not None
        )
        if saved is not None:
            saved.append(pre_activation)
        return y, (choices.weights, plan)

    def backward(
        self, memo: Any, x: Tensor, grad_y: Tensor, saved: Iterator[Tensor] | None
    ) -> Sequence[Tensor]:
        weights, plan = memo
        defers_wgrad = self._deferred is not None
        sinks = ([], skipping(self._modes)) if defers_wgrad else self._take_sinks()
        grad_x, grad_weights, *wgrad_operands = kernels.experts_backward(
            grad_y, x, saved and next(saved), *memo, self._parameters, self._lora, *sinks, defers_wgrad
        )
        if self._deferred is not None and (len(x) or not self._deferred):
            self._deferred += [grad_y, x, *wgrad_operands, weights, *plan]
        return grad_x, grad_weights

    @contextmanager
    def deferred_wgrad(self) -> Iterator[None]:
        """Defers the wgrad GEMMs, since each separate one reads and writes the whole weight gradient."""
        has_adapters = sum(parameter is not None for parameter in self._parameters) > _WEIGHT_COUNT
        self._deferred = [] if self._sinks and not has_adapters else None
        yield
        passes, self._deferred = self._deferred, None
        if passes is not None:
            kernels.experts_wgrad(passes, self._parameters, self._lora, *self._take_sinks())

    def _plan(self, choices: Choices) -> Sequence[Tensor]:
        count = self._parameters[0].shape[0]
        plan: Sequence[Tensor] = kernels.sort_by_expert(choices.experts, choices.first, count)
        if choices.pairs is None:
            return plan
        slots = slots_for(choices.pairs, count)
        return (*plan[:2], plan[2][:slots], plan[3][:slots], plan[4])

    def _take_sinks(self) -> tuple[Sequence[Tensor], Sequence[int]]:
        modes, self._modes = self._modes, accumulating(self._modes)
        return self._sinks, modes


class _Fp8LocalExperts(_LocalExperts):
    def __init__(self, fp8: Fp8State, weights: Sequence[Weights], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._fp8, self._trains_down, self._defers_wgrad = fp8, weights[1].train, False
        self._operands = (self._parameters, self._lora, [each.copy for each in weights], fp8.recipe)
        self._gradients: dict[int, ExpertWgrad] = {}

    def forward(
        self, x: Tensor, choices: Choices, residual: Tensor | None, saved: list[Tensor] | None
    ) -> tuple[Tensor, Any]:
        memo = choices.weights, self._plan(choices)
        y, *to_save = kernels.fp8_experts_forward(
            x, residual, *memo, *self._operands, self._trains_down, saved is not None
        )
        if saved is not None:
            saved += to_save
        return y, memo

    def backward(
        self, memo: Any, x: Tensor, grad_y: Tensor, saved: Iterator[Tensor] | None
    ) -> Sequence[Tensor]:
        sinks, modes = self._take_sinks()
        own_saved = list(islice(saved or (), _FP8_SAVED))
        grad_x, grad_weights, *terms = kernels.fp8_experts_backward(
            grad_y, x, own_saved, *memo, *self._operands, sinks, modes
        )
        terms[-1] = own_saved[1] if own_saved else terms[-1]
        offsets, *_, by_size = memo[1]
        for index, term in ((0, terms[:3]), (TENSORS_PER_SEGMENT, terms[3:])):
            # Without a gradient in the term, the weight is frozen or the operator has written its sink.
            if not term[0].numel():
                continue
            sink = sinks[sum(map(bool, modes[:index]))]
            if id(sink) not in self._gradients:
                earlier = self._fp8.deferred_wgrads.pop(id(sink), None)
                self._gradients[id(sink)] = earlier or ExpertWgrad(sink, accumulates(modes[index]), by_size)
            self._gradients[id(sink)].passes += [*term, offsets]
        if not self._defers_wgrad:
            self._finish_wgrads()
        return grad_x, grad_weights

    @contextmanager
    def deferred_wgrad(self) -> Iterator[None]:
        self._defers_wgrad = True
        yield
        self._defers_wgrad = False
        self._finish_wgrads()

    def _finish_wgrads(self) -> None:
        gradients, self._gradients = self._gradients, {}
        if self._fp8.defers_wgrads:
            self._fp8.deferred_wgrads |= gradients
        else:
            for gradient in gradients.values():
                gradient.finish()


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
        chosen, first, ctx.dispatcher, ctx.make_executor, ctx.lora, save = settings
        saved: list[Tensor] | None = (
            [] if save is SaveMode.PRE_ACTIVATION and any(ctx.needs_input_grad) else None
        )
        y = x
        if save is not SaveMode.INPUT_NO_OUTPUT:
            executor = ctx.dispatcher(ctx.make_executor(parameters, ctx.lora))
            y, ctx.memo = executor.forward(x, Choices(chosen, weights.detach(), first), residual, saved)
        ctx.save_for_backward(x, *parameters, *(saved or ()))
        ctx.sinks, ctx.count = Sinks(parameters), len(parameters)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, *rest = ctx.saved_tensors
        parameters, saved = rest[: ctx.count], rest[ctx.count :]
        sinks, modes, returned = ctx.sinks.open()
        executor = ctx.dispatcher(ctx.make_executor(parameters, ctx.lora, sinks, modes))
        grad_x, grad_weights = executor.backward(ctx.memo, x, grad_y, iter(saved) if saved else None)
        grad_residual = grad_y if ctx.needs_input_grad[1] else None
        return grad_x.view_as(x), grad_residual, grad_weights, None, *returned
