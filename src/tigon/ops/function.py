"""The base class of the autograd functions."""

from enum import Enum, auto
from typing import Any

import torch
from torch.autograd.function import once_differentiable


class Function(torch.autograd.Function):
    """An autograd function that refuses a second derivative, because its backward kernels are opaque."""

    def __init_subclass__(cls) -> None:
        plain, guarded = cls.backward, once_differentiable(cls.backward)

        def backward(ctx: Any, *gradients: Any) -> Any:
            # Gradients are enabled here only under `create_graph`, and the guard takes microseconds.
            return (guarded if torch.is_grad_enabled() else plain)(ctx, *gradients)

        cls.backward = staticmethod(backward)  # type: ignore[method-assign]

    @classmethod
    def call(cls, *arguments: object) -> Any:
        return cls.apply(*arguments)  # type: ignore[no-untyped-call]


class SaveMode(Enum):
    """The activations that an MLP or the experts save for the backward pass."""

    PRE_ACTIVATION = auto()
    INPUT = auto()  # The backward pass recomputes the first GEMM.
    # This saves the input and computes no output. It is for the end of a layer that is being recomputed only
    # to rebuild its saved tensors.
    INPUT_NO_OUTPUT = auto()


Gradients = tuple[torch.Tensor | None, ...]
