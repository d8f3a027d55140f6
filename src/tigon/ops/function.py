"""The base of the autograd functions."""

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


Gradients = tuple[torch.Tensor | None, ...]
