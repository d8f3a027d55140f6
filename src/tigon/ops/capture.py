"""CUDA graph capture that neither synchronizes with the GPU nor disturbs other threads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


@contextmanager
def capturing(stream: torch.cuda.Stream, pool: Any, graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    # torch.cuda.graph would synchronize, and the default error mode would make the data loader's threads
    # fail.
    stream.wait_stream(torch.cuda.current_stream(stream.device))
    with torch.cuda.stream(stream):
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            yield
        finally:
            graph.capture_end()
    torch.cuda.current_stream(stream.device).wait_stream(stream)
