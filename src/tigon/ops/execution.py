"""How layers' kernels reach the GPU, which decides which kernels are the fastest."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

# eager:    The host launches each kernel, so a small layer is faster with those that are cheap to launch.
# replayed: A CUDA graph may replay the kernels, so only the GPU's time counts.
# decoding: As `replayed`, and a pass without gradients may use kernels that are made for a few tokens.
ExecutionMode = Literal["eager", "replayed", "decoding"]

# This is not a context variable, because autograd's thread must recompute a layer with the same kernels.
_mode: ExecutionMode = "eager"


def execution_mode() -> ExecutionMode:
    return _mode


@contextmanager
def executing(mode: ExecutionMode) -> Iterator[None]:
    """Inside, layers choose their kernels for this mode. A backward pass follows its forward pass."""
    global _mode
    before, _mode = _mode, mode
    try:
        yield
    finally:
        _mode = before
