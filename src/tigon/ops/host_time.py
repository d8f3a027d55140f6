"""Whether a layer's choice of GEMMs counts the time that the host takes to launch them.

Small layers take longer to launch than to compute, so they are faster with kernels that are cheap to launch,
even if those are slower on the GPU. A CUDA graph's replay costs the host nothing for each kernel.
"""

from collections.abc import Iterator
from contextlib import contextmanager

# This is not a context variable, because autograd's thread must recompute a layer with the same kernels.
_is_counted = True


def counts_host_time() -> bool:
    return _is_counted


@contextmanager
def ignoring_host_time() -> Iterator[None]:
    """Inside, layers choose kernels by the GPU's time alone. A backward pass follows its forward pass."""
    global _is_counted
    before, _is_counted = _is_counted, False
    try:
        yield
    finally:
        _is_counted = before
