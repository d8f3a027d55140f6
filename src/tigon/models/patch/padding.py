"""Converts between packed tokens and a call's [rows, width] tensors, also around a user's own modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import torch
from torch import Tensor, nn

from tigon import ops
from tigon.models.patch.modules import has_own_hooks, has_stock_forward, is_patched, is_wrapped_since

# The layers of these packages treat every token alike, so they can be spared the padding.
_TOKENWISE = ("torch.", "transformers.", "peft.", "bitsandbytes.", "torchao.", "deepspeed.")


class Padding:
    """How packed tokens map to the caller's [rows, width] tensors."""

    def __init__(self, shape: torch.Size, selection: ops.Selection | None) -> None:
        self.shape = shape
        self._selection = selection

    def remove(self, padded: Tensor) -> Tensor:
        """Packs a [rows, width, features] tensor."""
        rows = padded.flatten(0, 1)
        return rows if self._selection is None else ops.select_rows(rows, self._selection)

    def pick(self, padded: Tensor) -> Tensor:
        """The real tokens' entries of a [rows, width] tensor."""
        return padded.flatten() if self._selection is None else padded.flatten()[self._selection.index]

    def place(self, ids: Tensor, filler: int) -> Tensor:
        """The reverse of `pick`. Padding comes back as `filler`."""
        if self._selection is not None:
            ids = torch.nn.functional.pad(ids, (1, 0), value=filler)[self._selection.inverse + 1]
        return ids.view(self.shape[0], -1)

    def restore(self, packed: Tensor) -> Tensor:
        """The reverse of `remove`. Padding comes back as zeros."""
        rows = packed if self._selection is None else ops.select_rows(packed, self._selection.reversed())
        return rows.unflatten(0, self.shape)  # type: ignore[no-any-return]


_active: ContextVar[Padding | None] = ContextVar("padding", default=None)


@contextmanager
def calling_with(padding: Padding | None) -> Iterator[None]:
    """Sets the layout that `call` uses. With None, modules get packed tokens."""
    token = _active.set(padding)
    try:
        yield
    finally:
        _active.reset(token)


def call(module: Any, packed: Tensor) -> Tensor:
    """Calls a module that cannot be fused. A user's code gets the shape that transformers would give it."""
    if (padding := _active.get()) is None or not runs_user_code(module):
        return cast(Tensor, module(packed))
    padded = module(padding.restore(packed.flatten(1)).unflatten(2, packed.shape[1:]))
    return padding.remove(padded.flatten(2)).reshape(-1, *padded.shape[2:])


def runs_user_code(module: Any) -> bool:
    """Whether calling it runs code that may index by row or position, as a hook that steers a token does."""
    return not isinstance(module, nn.Module) or any(
        has_own_hooks(part)
        or not type(part).__module__.startswith(_TOKENWISE)
        or ("forward" in vars(part) and not has_stock_forward(part))
        or (is_patched(part) and is_wrapped_since(part))
        for part in module.modules()
    )
