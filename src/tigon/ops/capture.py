"""CUDA graph capture that neither synchronizes with the GPU nor disturbs other threads."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


@contextmanager
def capturing(
    stream: torch.cuda.Stream, pool: Any, graph: "torch.cuda.CUDAGraph | PiecewiseGraph"
) -> Iterator[None]:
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


class PiecewiseGraph:
    """CUDA graphs, and the host calls that `between_graphs` has put between them.

    The calls are collectives. Captured, they would bind all ranks to capture and replay at the same times.
    """

    def __init__(self) -> None:
        self._pieces: list[Callable[[], None]] = []

    @property
    def has_host_calls(self) -> bool:
        return len(self._pieces) > 1

    def capture_begin(self, pool: Any, capture_error_mode: str) -> None:
        global _open_graph
        self._graph, self._options = torch.cuda.CUDAGraph(), (pool, capture_error_mode)
        self._graph.capture_begin(pool, capture_error_mode=capture_error_mode)
        _open_graph = self

    def capture_end(self) -> None:
        global _open_graph
        _open_graph = None
        with warnings.catch_warnings():  # No kernel lies between two host calls in a row.
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            self._graph.capture_end()
        self._pieces.append(self._graph.replay)

    def insert(self, call: Callable[[], None]) -> None:
        """Ends a graph and begins the next, which only the thread that began the capture may do."""
        self.capture_end()
        self._pieces.append(call)
        self.capture_begin(*self._options)

    def replay(self) -> None:
        for piece in self._pieces:
            piece()


_open_graph: PiecewiseGraph | None = None


def between_graphs(call: Callable[[], None]) -> None:
    """Makes a host call: now, or at this point of every replay if a `PiecewiseGraph` is being captured."""
    if _open_graph is None:
        call()
    else:
        _open_graph.insert(call)


def graph_alias(tensor: Tensor) -> Tensor:
    """A view of a contiguous tensor for a call `between_graphs`. It lets the graphs reuse the memory."""
    if _open_graph is None:
        return tensor
    interface = {
        "shape": (tensor.nbytes,),
        "typestr": "|u1",
        "data": (tensor.data_ptr(), False),
        "version": 2,
    }
    memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return memory.view(tensor.dtype).view(tensor.shape)
