"""The base of the autograd functions."""

from enum import Enum, auto
from typing import Any

import torch
from torch.autograd.function import once_differentiable


class Function(torch.autograd.Function):
    """Its backward pass runs kernels that autograd cannot see into, so a second derivative is refused."""

    def __init_subclass__(cls) -> None:
        cls.backward = staticmethod(once_differentiable(cls.backward))  # type: ignore[assignment,method-assign]

    @classmethod
    def call(cls, *arguments: object) -> Any:
        return cls.apply(*arguments)  # type: ignore[no-untyped-call]


class Keep(Enum):
    """What an MLP or the experts hold for the backward pass."""

    PRE_ACTIVATION = auto()
    INPUT = auto()  # The backward pass repeats the first product.
    # The same with no result, for the end of a layer that is run again only to fill what it holds.
    INPUT_ALONE = auto()


Gradients = tuple[torch.Tensor | None, ...]
