"""Leaves SMs free for collectives that overlap with compute.

A persistent kernel with a fixed share of work for each SM takes twice as long if one SM is held, because
that share starts only when the others have ended. Most of Tigon's kernels schedule their tiles dynamically,
and use every SM that is free. The rest, and cuBLAS's, must launch on fewer SMs.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

from tigon.ops.library import kernels

_NCCL_CLUSTER_SIZE = 4


def sm_margin_for(blocks: int) -> int:
    """Returns how many SMs the GEMMs lose to a collective's kernel with this many blocks.

    NCCL launches clusters of four where it can. Otherwise each block may split a pair of SMs that one of a
    GEMM's clusters would have used.
    """
    return blocks if blocks % _NCCL_CLUSTER_SIZE == 0 else 2 * blocks


@contextmanager
def leaving_sms_for(blocks: int) -> Iterator[None]:
    """Launches this process's kernels so that a collective with this many blocks can run beside them."""
    if not blocks or not torch.cuda.is_available():
        yield
        return
    _discard_first_use_warnings()
    margin, library = sm_margin_for(blocks), torch.backends.cuda.preferred_blas_library()
    kernels.set_sm_margin(margin)
    # torch passes its carve-out to cuBLASLt, but not to cuBLAS.
    torch._C._set_sm_carveout_experimental(margin)
    torch.backends.cuda.preferred_blas_library("cublaslt")
    try:
        yield
    finally:
        kernels.set_sm_margin(0)
        torch._C._set_sm_carveout_experimental(None)
        torch.backends.cuda.preferred_blas_library(library)


@cache
def _discard_first_use_warnings() -> None:
    """torch warns once that each setting is experimental, from C++ and so past Python's filters."""
    stderr = os.dup(2)
    try:
        with Path(os.devnull).open("wb") as null:
            os.dup2(null.fileno(), 2)
        library = torch.backends.cuda.preferred_blas_library()
        torch._C._set_sm_carveout_experimental(0)
        torch._C._set_sm_carveout_experimental(None)
        torch.backends.cuda.preferred_blas_library("cublaslt")
        torch.backends.cuda.preferred_blas_library(library)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
