"""Access to liger-kernel, an optional dependency, in its fastest configuration."""

from __future__ import annotations

import importlib
import math
import os
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch

from tigon.bench.optional import import_peer

_LOSS_CHUNK_ROWS = 4096


def load(module: str) -> Any:
    """Imports `liger_kernel.<module>`."""
    imported = import_peer(f"liger_kernel.{module}", "liger-kernel")
    _shorten_expert_tuning()
    return imported


def loss_chunking(rows: int, head: torch.Tensor) -> int:
    """Returns the `chunk_mem_const` that gives Liger's fused loss large chunks.

    Liger cuts the rows into vocabulary / (chunk_mem_const * width) chunks. At its default of 1 they are so
    small that rewriting the head's gradient for each takes several times as long as the GEMMs.
    """
    vocabulary, width = head.shape
    return math.ceil(vocabulary / (width * math.ceil(rows / _LOSS_CHUNK_ROWS)))


@cache
def _shorten_expert_tuning() -> None:
    """Compiles the candidates of Liger's expert kernels on all cores, and caches the tuning on disk.

    Liger would spend minutes compiling some 200 of them, one after another. The same candidates are timed.
    """
    os.environ.setdefault("TRITON_CACHE_AUTOTUNING", "1")
    triton = importlib.import_module("triton")
    for kernel in vars(importlib.import_module("liger_kernel.ops.fused_moe_kernels")).values():
        if isinstance(kernel, triton.runtime.Autotuner) and kernel.early_config_prune is None:
            kernel.early_config_prune = partial(_compile_candidates, triton, kernel.fn)


def _compile_candidates(triton: Any, kernel: Any, configs: Any, arguments: Any, /, **options: Any) -> Any:
    """Stands in for Triton's pruning hook, which sees the arguments before tuning. It prunes nothing."""
    # A candidate that fails to compile fails again under the tuner, which knows what to do with it.
    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool, ignore_errors=True):
        for config in configs:
            kernel.run(**{**arguments, **options, **config.all_kwargs(), "warmup": True})
    return configs
