"""Makes every element that a kernel fails to write, or reads before writing, show as NaN."""

import ctypes
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_M_PERTURB = -6
# glibc fills new blocks with the complement of the low byte, and 0xff bytes are NaN in every format.
_ALL_ONES = 0x100
_mallopt = getattr(ctypes.CDLL(None), "mallopt", lambda *_: 0)


@contextmanager
def poisoned_memory() -> Iterator[None]:
    # Torch's deterministic mode fills `empty` with NaN, but the stable ABI bypasses that on the CPU.
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    # A deterministic run turns it off.
    torch.utils.deterministic.fill_uninitialized_memory = True  # type: ignore[attr-defined]
    _mallopt(_M_PERTURB, _ALL_ONES)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*deterministic")
            yield
    finally:
        _mallopt(_M_PERTURB, 0)
        torch.set_deterministic_debug_mode(before)
