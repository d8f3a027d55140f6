"""The mixture of experts, in stages: route, then dispatch, experts and combine."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from itertools import islice
from typing import Any, NamedTuple, Protocol, cast

import torch
from torch import Tensor

from tigon.ops.fp8.functions import Weights
from tigon.ops.fp8.state import BankGradient, Fp8
from tigon.ops.function import Function, Gradients, Keep
from tigon.ops.library import compute_dtype, kernels
from tigon.ops.segments import TENSORS_PER_SEGMENT, Adapter, Segment, flatten
from tigon.ops.sinks import Sinks, accumulates, accumulating, skipping

GROUP_ALIGNMENT = 16  # csrc/kernels/dispatch/dispatch.h
_BANKS = 2
_FP8_KEPT = 4  # tensors of a forward pass; csrc/ops/fp8/experts.cpp


def slots_for(pairs: int, experts: int) -> int:
    return (pairs + (experts + 1) * (GROUP_ALIGNMENT - 1)) // GROUP_ALIGNMENT * GROUP_ALIGNMENT


class Routing(NamedTuple):
    experts: Tensor  # int32 [tokens, top_k]
    weights: Tensor  # fp32 [tokens, top_k]
    load: Tensor  # fp32 [2, experts] if asked for: how many tokens chose each, and their summed probability


class Choices(NamedTuple):
    experts: Tensor  # int32 [tokens, top_k]
    weights: Tensor
    first: int = 0  # The number that stands for the first expert of those that they are given to.
    pairs: int | None = None  # At most this many choices fall on those experts.


class ExpertExecutor(Protocol):
    """Some experts' two passes, outside autograd.

    The first returns a small memo for the second. To `kept` it adds large tensors that save repeating.
    """

    def forward(
        self, x: Tensor, choices: Choices, residual: Tensor | None, kept: list[Tensor] | None
    ) -> tuple[Tensor, Any]: ...

    def backward(
        self, memo: Any, x: Tensor, grad_y: Tensor, kept: Iterator[Tensor] | None
    ) -> Sequence[Tensor]:
        """The gradients of x and of the choices' weights."""

    def together(self) -> AbstractContextManager[None]:
        """The backward passes inside may leave the experts' own gradients to one product at its end."""


TokenDispatcher = Callable[[ExpertExecutor], ExpertExecutor]  # From one rank's experts to all ranks'.


def route(
    logits: Tensor,
    top_k: int,
    *,
    normalize: bool,
    live: Tensor | None = None,
    needs_load: bool = False,
    replayed: Tensor | None = None,
) -> Routing:
    """Spare rows choose no expert. `live` is int32: the count of rows before them, or a flag for each row.

    A row whose `replayed` choices are all experts makes those again, at the weights that they now have.
    """
    return Routing(*_Route.call(logits, live, top_k, normalize, needs_load, replayed))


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
    keep: Keep = Keep.PRE_ACTIVATION,
    fp8: Fp8 | None = None,
) -> Tensor:
    """residual + the weighted sum of the chosen SwiGLU experts' outputs.

    `gate_up` [E, 2F, D] and `down` [E, D, F] hold the experts from `first_expert` on.
    Any other choice adds nothing, unless `dispatcher` finds its expert on another rank.
    """
    banks = [Segment(gate_up, None, adapters[0], fp8), Segment(down, None, adapters[1], fp8)]
    parameters, lora = flatten(banks)
    bank = partial(_Fp8Bank, fp8, [Weights.of([each]) for each in banks]) if fp8 else _Bank
    if keep is Keep.PRE_ACTIVATION and not torch.is_grad_enabled():
        keep = Keep.INPUT
    how = (chosen, first_expert, dispatcher or (lambda own: own), bank, lora, keep)
    return cast(Tensor, _Experts.call(x.to(compute_dtype(x)), residual, weights, how, *parameters))


class _Route(Function):
    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        live: Tensor | None,
        top_k: int,
        normalize: bool,
        needs_load: bool,
        replayed: Tensor | None,
    ) -> Any:
        chosen, weights, load = kernels.route_forward(logits, live, top_k, normalize, needs_load, replayed)
        ctx.save_for_backward(logits, chosen, weights)
        ctx.normalize, ctx.has_load = normalize, needs_load
        return chosen, weights, load

    @staticmethod
    def backward(ctx: Any, _: Tensor, grad_weights: Tensor, grad_load: Tensor) -> Gradients:
        grad_logits = kernels.route_backward(
            *ctx.saved_tensors, grad_weights, grad_load if ctx.has_load else None, ctx.normalize
        )
        return grad_logits, None, None, None, None, None


class _Bank:
    """The experts that are here. Each backward pass adds to the gradients of the one before."""

    def __init__(
        self,
        parameters: Sequence[Any],
        lora: list[float],
        sinks: Sequence[Tensor] = (),
        modes: Sequence[int] = (),
    ) -> None:
        self._parameters, self._lora, self._sinks, self._modes = parameters, lora, sinks, modes
        self._postponed: list[Tensor] | None = None

    def forward(
        self, x: Tensor, choices: Choices, residual: Tensor | None, kept: list[Tensor] | None
    ) -> tuple[Tensor, Any]:
        plan = self._plan(choices)
        y, pre_activation = kernels.experts_forward(
            x, residual, choices.weights, plan, self._parameters, self._lora, kept is not None
        )
        if kept is not None:
            kept.append(pre_activation)
        return y, (choices.weights, plan)

    def backward(
        self, memo: Any, x: Tensor, grad_y: Tensor, kept: Iterator[Tensor] | None
    ) -> Sequence[Tensor]:
        weights, plan = memo
        postpones = self._postponed is not None
        sinks = ([], skipping(self._modes)) if postpones else self._take_sinks()
        grad_x, grad_weights, *left = kernels.experts_backward(
            grad_y, x, kept and next(kept), *memo, self._parameters, self._lora, *sinks, postpones
        )
        if self._postponed is not None and (len(x) or not self._postponed):
            self._postponed += [grad_y, x, *left, weights, *plan]
        return grad_x, grad_weights

    @contextmanager
    def together(self) -> Iterator[None]:
        """Each pass of its own would read and write the whole of the banks' gradients."""
        has_adapters = sum(parameter is not None for parameter in self._parameters) > _BANKS
        self._postponed = [] if self._sinks and not has_adapters else None
        yield
        passes, self._postponed = self._postponed, None
        if passes is not None:
            kernels.experts_bank_gradients(passes, self._parameters, self._lora, *self._take_sinks())

    def _plan(self, choices: Choices) -> Sequence[Tensor]:
        count = self._parameters[0].shape[0]
        plan: Sequence[Tensor] = kernels.dispatch(choices.experts, choices.first, count)
        if choices.pairs is None:
            return plan
        slots = slots_for(choices.pairs, count)
        return (*plan[:2], plan[2][:slots], plan[3][:slots], plan[4])

    def _take_sinks(self) -> tuple[Sequence[Tensor], Sequence[int]]:
        modes, self._modes = self._modes, accumulating(self._modes)
        return self._sinks, modes


class _Fp8Bank(_Bank):
    def __init__(self, fp8: Fp8, weights: Sequence[Weights], *arguments: Any) -> None:
        super().__init__(*arguments)
        self._fp8, self._trains_down, self._is_together = fp8, weights[1].train, False
        self._operands = (self._parameters, self._lora, [each.copy for each in weights])
        self._gradients: dict[int, BankGradient] = {}

    def forward(
        self, x: Tensor, choices: Choices, residual: Tensor | None, kept: list[Tensor] | None
    ) -> tuple[Tensor, Any]:
        memo = choices.weights, self._plan(choices)
        y, *made = kernels.fp8_experts_forward(
            x, residual, *memo, *self._operands, self._trains_down, kept is not None
        )
        if kept is not None:
            kept += made
        return y, memo

    def backward(
        self, memo: Any, x: Tensor, grad_y: Tensor, kept: Iterator[Tensor] | None
    ) -> Sequence[Tensor]:
        sinks, modes = self._take_sinks()
        own = list(islice(kept or (), _FP8_KEPT))
        grad_x, grad_weights, *terms = kernels.fp8_experts_backward(
            grad_y, x, own, *memo, *self._operands, sinks, modes
        )
        terms[-1] = own[1] if own else terms[-1]
        offsets, *_, by_size = memo[1]
        for index, term in ((0, terms[:3]), (TENSORS_PER_SEGMENT, terms[3:])):
            if not modes[index]:
                continue
            sink = sinks[sum(map(bool, modes[:index]))]
            if id(sink) not in self._gradients:
                earlier = self._fp8.waiting.pop(id(sink), None)
                self._gradients[id(sink)] = earlier or BankGradient(sink, accumulates(modes[index]), by_size)
            self._gradients[id(sink)].passes += [*term, offsets]
        if not self._is_together:
            self._finish()
        return grad_x, grad_weights

    @contextmanager
    def together(self) -> Iterator[None]:
        self._is_together = True
        yield
        self._is_together = False
        self._finish()

    def _finish(self) -> None:
        gradients, self._gradients = self._gradients, {}
        if self._fp8.waits:
            self._fp8.waiting |= gradients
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
        how: tuple[Any, ...],
        *parameters: Tensor | None,
    ) -> Any:
        chosen, first, ctx.dispatcher, ctx.bank, ctx.lora, keep = how
        kept: list[Tensor] | None = [] if keep is Keep.PRE_ACTIVATION and any(ctx.needs_input_grad) else None
        y = x
        if keep is not Keep.INPUT_ALONE:
            server = ctx.dispatcher(ctx.bank(parameters, ctx.lora))
            y, ctx.memo = server.forward(x, Choices(chosen, weights.detach(), first), residual, kept)
        ctx.save_for_backward(x, *parameters, *(kept or ()))
        ctx.sinks, ctx.count = Sinks(parameters), len(parameters)
        return y

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> Gradients:
        x, *rest = ctx.saved_tensors
        parameters, kept = rest[: ctx.count], rest[ctx.count :]
        sinks, modes, returned = ctx.sinks.open()
        server = ctx.dispatcher(ctx.bank(parameters, ctx.lora, sinks, modes))
        grad_x, grad_weights = server.backward(ctx.memo, x, grad_y, iter(kept) if kept else None)
        grad_residual = grad_y if ctx.needs_input_grad[1] else None
        return grad_x.view_as(x), grad_residual, grad_weights, None, *returned
