"""Gradient clipping and AdamW, in two passes over memory and with nothing read back from the GPU."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from itertools import groupby
from threading import Event
from typing import NamedTuple, cast

import torch
from torch import Tensor

from tigon.ops.fp8.state import WeightCopy
from tigon.ops.library import kernels
from tigon.ops.sinks import GradientBuffer, collecting, flat_zeros_like
from tigon.optim.master_weights import SplitMaster, split_master, start_from
from tigon.optim.state_size import state_dtype

STATE_KINDS = ("first_moment", "second_moment", "master")
_VECTOR_BYTES = 16


def _new_gradients(parameters: Sequence[Tensor], master_weights: bool) -> list[GradientBuffer]:
    """Consecutive matrices of one width share a storage, so that one wgrad GEMM can fill several."""
    runs = groupby(parameters, lambda p: (state_dtype(p.dtype, master_weights), p.shape[1:]))
    return [
        GradientBuffer(place) for (dtype, _), run in runs for place in flat_zeros_like(list(run), dtype)[1]
    ]


class ParameterState(NamedTuple):
    """The optimizer's own memory for one parameter, to read or to overwrite once the device is idle."""

    values: dict[str, list[Tensor | SplitMaster]]  # Both moments and any master, each as flat parts in order.
    updates: list[Tensor]  # Every part's count of updates so far. They are all equal.


class AdamW:
    """A fused AdamW over (parameter, learning rate, weight decay) triples, with their gradient buffers.

    With master weights, a bf16 parameter has the remaining 16 bits of its fp32 value beside it, and its
    gradient and moments are fp32. Without, all are in the parameter's dtype, and bf16 is rounded
    stochastically. `initial_masters` may give a master's first values, where they are finer than the
    parameter's. One rank of several brings its own `gradients`, and may have nothing to train.
    """

    def __init__(
        self,
        parameters: Sequence[tuple[Tensor, float, float]],
        master_weights: bool,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        max_grad_norm: float = 1.0,
        seed: int = 0,
        initial_masters: Mapping[Tensor, Tensor] | None = None,
        gradients: Sequence[GradientBuffer] | None = None,
    ) -> None:
        self.parameters = [parameter for parameter, _, _ in parameters]
        self._rates, self._decays = [rate for _, rate, _ in parameters], [decay for _, _, decay in parameters]
        self._settings = (*betas, epsilon, max_grad_norm)
        self.gradients = _new_gradients(self.parameters, master_weights) if gradients is None else gradients
        self._generator = torch.Generator().manual_seed(seed)
        masters = [
            (initial_masters or {}).get(p, p.detach())
            if master_weights and p.dtype != torch.float32
            else None
            for p in self.parameters
        ]
        self._make_state(masters)
        self._state_read: Event | None = None

    def state(self) -> dict[Tensor, ParameterState]:
        """Views of each parameter's state, for saving and restoring it."""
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
        """Holds back updates until the returned event is set, so that another thread may read the state."""
        self._state_read = Event()
        return self._state_read

    def _make_state(self, masters: Sequence[Tensor | None]) -> None:
        self._remainders = [
            parameter.new_empty(0, dtype=torch.float32) if master is None else start_from(master, parameter)
            for parameter, master in zip(self.parameters, masters, strict=True)
        ]
        self._first = [torch.zeros_like(gradient.tensor) for gradient in self.gradients]
        self._second = [torch.zeros_like(gradient.tensor) for gradient in self.gradients]
        self._has_remainders = any(master is not None for master in masters)
        self._steps, self._seeds = self._new_counters(len(self.parameters))

    def _new_counters(self, count: int) -> tuple[Tensor, list[int]]:
        """Returns the step counts, and the seeds for stochastic rounding."""
        steps = torch.zeros(count, dtype=torch.int32, device=self.parameters[0].device if count else None)
        return steps, torch.randint(2**32, (count,), generator=self._generator, device="cpu").tolist()

    def wait_for_update(self, module: torch.nn.Module | None = None) -> None:
        """Makes the current stream wait for the last update of a block, or of everything."""

    def wait_for_update_outside_blocks(self) -> None:
        """Makes the current stream wait for the last update of the parameters that are in no block."""

    def discard_gradients(self) -> None:
        """Marks the gradients as unwritten, so that the next backward pass overwrites them."""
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
        """Clips the gradients and updates the weights. If the norm is not finite, nothing changes.

        It returns the norm before clipping, which it measures unless `norm` is given. It also refreshes those
        of the FP8 `copies` that it can write in the same pass, and marks them as up to date.
        """
        self.absorb()
        indices = [i for i, gradient in enumerate(self.gradients) if gradient.written]
        if not indices:
            return torch.zeros((), device=self.parameters[0].device) if norm is None else norm
        if norm is None:
            norm = cast(Tensor, kernels.gradient_norm([self.gradients[i].tensor for i in indices]))
        if self._state_read:
            self._state_read.wait()
        self._update(norm, indices, lr_factor, copies)
        for gradient in self.gradients:
            gradient.written = False
        return norm

    def _update(
        self, norm: Tensor, indices: Sequence[int], lr_factor: float, copies: Sequence[WeightCopy]
    ) -> None:
        indices, written = self._with_copied_first(indices, copies) if copies else (indices, [])
        arguments = (
            norm,
            [self.parameters[i] for i in indices],
            [self.gradients[i].tensor for i in indices],
            [self._first[i] for i in indices],
            [self._second[i] for i in indices],
            [self._remainders[i] for i in indices] if self._has_remainders else [],
            self._steps,
            indices,
            [self._rates[i] * lr_factor for i in indices],
            [self._decays[i] for i in indices],
            [self._seeds[i] for i in indices],
            *self._settings,
        )
        if not written:
            kernels.adamw_step(*arguments)
            return
        fp8_data, counts = [copy.data for copy in written], [len(copy.weights) for copy in written]
        kernels.adamw_step_with_fp8_copies(*arguments, fp8_data, counts)
        for copy in written:
            copy.written_by_optimizer = True

    def _with_copied_first(
        self, indices: Sequence[int], copies: Sequence[WeightCopy]
    ) -> tuple[list[int], list[WeightCopy]]:
        """Returns the copies that the update can write, after the indices with their weights first."""
        remaining, copied, written = {id(self.parameters[i]): i for i in indices}, [], []
        for copy in copies:
            # MXFP8's blocks span several threads' elements, so its copies are cast by a kernel of their own.
            if copy.recipe == "fp8" and all(
                id(weight) in remaining and weight.data_ptr() % _VECTOR_BYTES == 0 for weight in copy.weights
            ):
                copied += [remaining.pop(id(weight)) for weight in copy.weights]
                written.append(copy)
        return [*copied, *remaining.values()], written
