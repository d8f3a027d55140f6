"""Clipping and AdamW in two passes over memory, with nothing read back."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from threading import Event
from typing import NamedTuple, cast

import torch
from torch import Tensor

from tigon.ops.fp8 import WeightCopy
from tigon.ops.library import kernels
from tigon.ops.sinks import GradientBuffer, collecting, side_by_side
from tigon.optim.master_weights import SplitMaster, split_master, start_from

STATE_KINDS = ("first_moment", "second_moment", "master")
_VECTOR_BYTES = 16


def _new_gradients(parameters: Sequence[Tensor], wide: bool) -> list[GradientBuffer]:
    runs = groupby(parameters, lambda p: (torch.float32 if wide else p.dtype, p.shape[1:]))
    return [GradientBuffer(place) for (dtype, _), run in runs for place in side_by_side(list(run), dtype)[1]]


class ParameterState(NamedTuple):
    """The optimizer's own memory for one parameter, to read or to overwrite once the device is idle."""

    values: dict[str, list[Tensor | SplitMaster]]  # Both moments and any master, each as flat parts in order.
    updates: list[Tensor]  # Every part's count of updates so far. They are all equal.


class AdamW:
    """Takes (parameter, learning rate, weight decay) triples.

    With master weights, a bf16 parameter has the rest of its fp32 value beside it, and its gradient and
    moments are fp32. Without, all are in the parameter's dtype, and bf16 is rounded stochastically. `exact`
    may give a master's first values, where they are finer than the parameter's. A rank among others brings
    its own `gradients`, and may have nothing to train.
    """

    def __init__(
        self,
        entries: Sequence[tuple[Tensor, float, float]],
        master_weights: bool,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        max_grad_norm: float = 1.0,
        seed: int = 0,
        exact: Mapping[Tensor, Tensor] | None = None,
        gradients: Sequence[GradientBuffer] | None = None,
    ) -> None:
        self.parameters = [parameter for parameter, _, _ in entries]
        self._rates, self._decays = [rate for _, rate, _ in entries], [decay for _, _, decay in entries]
        self._settings = (*betas, epsilon, max_grad_norm)
        self.gradients = _new_gradients(self.parameters, master_weights) if gradients is None else gradients
        self._generator = torch.Generator().manual_seed(seed)
        starts = [
            (exact or {}).get(p, p.detach()) if master_weights and p.dtype != torch.float32 else None
            for p in self.parameters
        ]
        self._make_state(starts)
        self._state_read: Event | None = None

    def state(self) -> dict[Tensor, ParameterState]:
        states = {}
        for index, parameter in enumerate(self.parameters):
            parts: list[list[Tensor | SplitMaster]] = [
                [self._first[index].view(-1)],
                [self._second[index].view(-1)],
            ]
            if self._remainders[index].numel():
                parts.append([*split_master(parameter, self._remainders[index])])
            states[parameter] = ParameterState(
                dict(zip(STATE_KINDS, parts, strict=False)), [self._steps[index]]
            )
        return states

    def hold_updates(self) -> Event:
        """Weights and state stay as they are until the event is set, so another thread may read them."""
        self._state_read = Event()
        return self._state_read

    def _make_state(self, starts: Sequence[Tensor | None]) -> None:
        self._remainders = [
            parameter.new_empty(0, dtype=torch.float32) if start is None else start_from(start, parameter)
            for parameter, start in zip(self.parameters, starts, strict=True)
        ]
        self._first = [torch.zeros_like(gradient.tensor) for gradient in self.gradients]
        self._second = [torch.zeros_like(gradient.tensor) for gradient in self.gradients]
        self._steps, self._seeds = self._counters(len(self.parameters))

    def _counters(self, count: int) -> tuple[Sequence[Tensor], list[int]]:
        """Step counts, and seeds for the rounding."""
        steps = self.parameters[0].new_zeros(count, dtype=torch.int32).unbind() if count else ()
        return steps, torch.randint(2**32, (count,), generator=self._generator, device="cpu").tolist()

    def wait_for_update(self, module: torch.nn.Module | None = None) -> None:
        """Makes the current stream wait for the last update of a block, or of everything."""

    def wait_for_update_outside_blocks(self) -> None:
        pass

    def discard_gradients(self) -> None:
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            gradient.written, parameter.grad = False, None

    def collecting(self) -> AbstractContextManager[None]:
        """Inside, Tigon's operators add gradients straight into `gradients`."""
        return collecting(list(zip(self.parameters, self.gradients, strict=True)))

    def absorb(self) -> None:
        """Moves into `gradients` whatever autograd has left in `.grad`."""
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            gradient.absorb(parameter)

    @torch.no_grad()
    def step(
        self, lr_factor: float = 1.0, norm: Tensor | None = None, copies: Sequence[WeightCopy] = ()
    ) -> Tensor:
        """Returns the gradients' norm before clipping, unless given. If it is not finite, nothing changes.

        It writes and marks those of the FP8 `copies` that it can on its way.
        """
        self.absorb()
        reached = [i for i, gradient in enumerate(self.gradients) if gradient.written]
        if not reached:
            return torch.zeros((), device=self.parameters[0].device) if norm is None else norm
        if norm is None:
            norm = cast(Tensor, kernels.gradient_norm([self.gradients[i].tensor for i in reached]))
        if self._state_read:
            self._state_read.wait()
        self._update(norm, reached, lr_factor, copies)
        self.discard_gradients()
        return norm

    def _update(
        self, norm: Tensor, reached: Sequence[int], lr_factor: float, copies: Sequence[WeightCopy]
    ) -> None:
        left, copied, written = {id(self.parameters[i]): i for i in reached}, [], []
        for copy in copies:
            if all(id(weight) in left and weight.data_ptr() % _VECTOR_BYTES == 0 for weight in copy.weights):
                copied += [left.pop(id(weight)) for weight in copy.weights]
                written.append(copy)
        reached = [*copied, *left.values()]
        state = (
            [column[i] for i in reached]
            for column in (self._first, self._second, self._remainders, self._steps)
        )
        arguments = (
            norm,
            [self.parameters[i] for i in reached],
            [self.gradients[i].tensor for i in reached],
            *state,
            [self._rates[i] * lr_factor for i in reached],
            [self._decays[i] for i in reached],
            [self._seeds[i] for i in reached],
            *self._settings,
        )
        if not written:
            kernels.adamw_step(*arguments)
            return
        codes, counts = [copy.codes for copy in written], [len(copy.weights) for copy in written]
        kernels.adamw_step_with_copies(*arguments, codes, counts)
        for copy in written:
            copy.has_followed = True
