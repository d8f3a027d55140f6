"""The experts' deferred wgrad GEMMs. One GEMM serves several backward passes, and writes a gradient once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from tigon.ops.library import kernels
from tigon.ops.sinks import accumulates


class WgradTerm(NamedTuple):
    """One backward pass's operands, which csrc/layers/moe/deferred_wgrad.h describes."""

    offsets: Tensor
    gradient: Tensor | None
    input: Tensor | None
    gradient_amax: Tensor | None = None
    gradient_tokens: Tensor | None = None
    input_tokens: Tensor | None = None


@dataclass
class ExpertWgrad:
    """An expert weight's wgrad GEMM, for the backward passes that have not reached its sink."""

    sink: Tensor
    accumulates: bool
    by_size: Tensor
    terms: list[WgradTerm] = field(default_factory=list)

    def finish(self) -> None:
        fields = [each for term in self.terms for each in term]
        kernels.experts_wgrad(fields, self.by_size, self.sink, self.accumulates)


class WgradQueue:
    """Holds wgrad GEMMs while it is open. Once it is closed, the next pass into a sink runs them too."""

    def __init__(self) -> None:
        self.is_open = False
        self._pending: dict[int, ExpertWgrad] = {}

    @property
    def defers(self) -> bool:
        """Whether a backward pass must hand its wgrad GEMMs to `add`."""
        return self.is_open or bool(self._pending)

    def add(
        self,
        deferred: Sequence[Tensor],
        plan: Sequence[Tensor],
        sinks: Sequence[Tensor],
        modes: Sequence[int],
        *,
        x: Tensor | None = None,
        grad_y: Tensor | None = None,
        fp8_activation: Tensor | None = None,
    ) -> None:
        """Takes the operands that a backward operator deferred, with the sinks of the experts' parameters.

        The operator leaves out an operand that was its own argument. Those are `x` and `grad_y`, or in FP8
        the activation that the forward pass saved.
        """
        offsets, _, _, tokens, by_size = plan
        grad_pre, grad_pre_amax, fp8_x, fp8_grad_y, grad_y_amax, activation = map(present, deferred)
        gate_up, down = 0, len(modes) // 2  # Each weight comes first among its projection's parameters.
        terms = {}
        if fp8_x is not None:
            terms[gate_up] = WgradTerm(offsets, grad_pre, fp8_x, grad_pre_amax)
        elif grad_pre is not None:
            terms[gate_up] = WgradTerm(offsets, grad_pre, x, input_tokens=tokens)
        if fp8_grad_y is not None:
            activation = fp8_activation if activation is None else activation
            terms[down] = WgradTerm(offsets, fp8_grad_y, activation, grad_y_amax)
        elif activation is not None:
            terms[down] = WgradTerm(offsets, grad_y, activation, gradient_tokens=tokens)
        for index, term in terms.items():
            sink = sinks[sum(map(bool, modes[:index]))]
            wgrad = self._pending.setdefault(id(sink), ExpertWgrad(sink, accumulates(modes[index]), by_size))
            wgrad.terms.append(term)
            wgrad.by_size = by_size
            if not self.is_open:
                self._pending.pop(id(sink)).finish()

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Defers the wgrad GEMMs inside the block to its end, or further if the queue was already open."""
        was_open, self.is_open = self.is_open, True
        try:
            yield
        except BaseException:
            self._pending.clear()  # They would be added to the gradients of the step's next attempt.
            raise
        finally:
            self.is_open = was_open
        if not was_open:
            self.finish()

    def finish(self) -> None:
        while self._pending:
            self._pending.popitem()[1].finish()


def present(result: Tensor) -> Tensor | None:
    """Returns an operator's result, or None if it is the placeholder for one that does not exist."""
    return None if result.shape == (0,) else result
