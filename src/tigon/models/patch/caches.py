"""What a call with transformers' arguments leaves in its KV cache, and the gradients that come back."""

from typing import Any

import torch
from torch import Tensor

from tigon.errors import TigonError


class UnfilledCache:
    """Stands where transformers would return a cache that Tigon did not fill.

    None would be a legal argument of the next call, which would then silently see no prefix.
    """

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __repr__(self) -> str:
        return f"UnfilledCache({self.reason!r})"


def rotated_keys(keys: Tensor, table: Tensor) -> Tensor:
    """RoPE on [tokens, heads, size] in torch's operators, since the kernel for caches has no gradient."""
    cos, sin = table[:, None].chunk(2, -1)
    half = cos.shape[-1]
    first, second, rest = keys.float().split([half, half, keys.shape[-1] - 2 * half], -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1).to(keys.dtype)


class _RefuseBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, *_: Tensor) -> Tensor:
        return states.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise TigonError(
            "Tigon has no gradient for the recurrent state that Qwen3.5 leaves in a cache. Run the whole "
            "sequence in one call, or run the prefix under torch.no_grad()."
        )


def refusing_backward(states: Tensor, *sources: Tensor) -> Tensor:
    """A copy of `states` that raises if a gradient reaches it which one of its `sources` should get."""
    return _RefuseBackward.apply(states, *sources)  # type: ignore[no-any-return, no-untyped-call]
