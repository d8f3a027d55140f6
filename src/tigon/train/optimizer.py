"""Clipping and AdamW in two passes over memory, with nothing read back."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import groupby

import torch
from torch import Tensor

from tigon.errors import TigonError
from tigon.ops.library import kernels
from tigon.ops.sinks import GradientBuffer, collecting

_ALIGNMENT = 128  # elements


def _side_by_side(parameters: Sequence[Tensor], wide: bool) -> list[Tensor]:
    """Zeros for each parameter. Neighbours share a storage, so that one product can fill q, k and v."""
    tensors = []
    for (dtype, _), run in groupby(parameters, lambda p: (torch.float32 if wide else p.dtype, p.shape[1:])):
        neighbours = list(run)
        sizes = [-(-parameter.numel() // _ALIGNMENT) * _ALIGNMENT for parameter in neighbours]
        places = neighbours[0].new_zeros(sum(sizes), dtype=dtype).split(sizes)
        tensors += [place[: p.numel()].view(p.shape) for place, p in zip(places, neighbours, strict=True)]
    return tensors


class AdamW:
    """Takes (parameter, learning rate, weight decay) triples.

    With master weights, each narrow parameter has an fp32 copy, and its gradient and moments are fp32.
    Without, all are in the parameter's dtype, and bf16 is rounded stochastically.
    """

    def __init__(
        self,
        entries: Sequence[tuple[Tensor, float, float]],
        master_weights: bool,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
        max_grad_norm: float = 1.0,
        seed: int = 0,
    ) -> None:
        if not entries:
            raise TigonError(
                "Every parameter is frozen, so there is nothing to train. Unfreeze a part of the model."
            )
        self.parameters, self._rates, self._decays = (list(column) for column in zip(*entries, strict=True))
        self._settings = (*betas, epsilon, max_grad_norm)
        device = self.parameters[0].device

        def state(parameter: Tensor) -> Tensor:
            return torch.zeros(
                parameter.shape, dtype=torch.float32 if master_weights else parameter.dtype, device=device
            )

        def master(parameter: Tensor) -> Tensor:
            narrow = master_weights and parameter.dtype != torch.float32
            return parameter.detach().float() if narrow else torch.empty(0, device=device)

        self.gradients = [GradientBuffer(tensor) for tensor in _side_by_side(self.parameters, master_weights)]
        self.masters = [master(parameter) for parameter in self.parameters]
        self._first = [state(parameter) for parameter in self.parameters]
        self._second = [state(parameter) for parameter in self.parameters]
        self._steps = torch.zeros(len(entries), dtype=torch.int32, device=device).unbind()
        generator = torch.Generator().manual_seed(seed)
        self._seeds = torch.randint(2**32, (len(entries),), generator=generator, device="cpu").tolist()

    def collecting(self) -> AbstractContextManager[None]:
        """Inside, Tigon's operators add gradients straight into `gradients`."""
        return collecting(list(zip(self.parameters, self.gradients, strict=True)))

    def absorb(self) -> None:
        """Moves into `gradients` whatever autograd has left in `.grad`."""
        for parameter, gradient in zip(self.parameters, self.gradients, strict=True):
            if parameter.grad is not None:
                (gradient.tensor.add_ if gradient.written else gradient.tensor.copy_)(parameter.grad)
                gradient.written, parameter.grad = True, None

    @torch.no_grad()
    def step(self, lr_factor: float = 1.0) -> Tensor:
        """Returns the gradients' norm before clipping. If that is not finite, nothing changes."""
        self.absorb()
        reached = [i for i, gradient in enumerate(self.gradients) if gradient.written]
        if not reached:
            return torch.zeros((), device=self.parameters[0].device)
        gradients = [self.gradients[i].tensor for i in reached]
        norm: Tensor = kernels.gradient_norm(gradients)
        state = (
            [column[i] for i in reached] for column in (self._first, self._second, self.masters, self._steps)
        )
        kernels.adamw_step(
            norm,
            [self.parameters[i] for i in reached],
            gradients,
            *state,
            [self._rates[i] * lr_factor for i in reached],
            [self._decays[i] for i in reached],
            [self._seeds[i] for i in reached],
            *self._settings,
        )
        for gradient in self.gradients:
            gradient.written = False
        return norm
