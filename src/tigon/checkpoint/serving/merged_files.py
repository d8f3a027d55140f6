"""Writes a merged model's weight files, as a pipeline over ranges of a few megabytes.

Each file has a thread that writes it front to back. Ahead of those threads, a pool reads each range, merges
and quantises it on the device, and copies it back. Memory is therefore bounded, whatever the tensors' sizes.
"""

from collections import deque
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice
from pathlib import Path

import torch
from torch import Tensor

from tigon.checkpoint import block_fp8
from tigon.checkpoint.merge import MergedCheckpoint
from tigon.checkpoint.model_files import write_index
from tigon.checkpoint.writer import TensorEntry, require_finite, split_into_files, write_files
from tigon.runtime.cores import cores_of_rank
from tigon.runtime.host_group import SINGLE_PROCESS

_MAX_WORKERS, _MAX_OPEN_FILES = 16, 8
_RANGES_AHEAD = 8  # for each file
_GPU_BYTES = 2**31  # The workers' ranges and their cuBLAS workspaces take less than this.


def merging_device(may_use_gpu: bool) -> torch.device:
    """Returns the GPU, with its context started, unless there is none or another job has filled it."""
    try:
        if may_use_gpu and torch.cuda.is_available() and torch.cuda.mem_get_info()[0] >= _GPU_BYTES:
            return torch.device("cuda", torch.cuda.current_device())
    except RuntimeError:  # The context itself did not fit, or the GPU is in another process's exclusive use.
        pass
    return torch.device("cpu")


class MergedFiles:
    """The weight files of `source`, in which the tensors that `fp8_names` names are block-scaled FP8."""

    def __init__(self, source: MergedCheckpoint, fp8_names: Collection[str], shard_bytes: int) -> None:
        self._source, self._fp8_names = source, fp8_names
        self._results: dict[str, Iterator[Tensor]] = {}
        self._scales: dict[str, list[Tensor]] = {name: [] for name in fp8_names}
        entries = {
            name: TensorEntry(
                stored.shape,
                block_fp8.DTYPE if name in fp8_names else stored.dtype,
                partial(self._values, name),
            )
            for name, stored in source.tensors.items()
        }
        # Scales are a 4,096th of their weight, so they join its file without counting towards the size.
        self.files = {
            file: dict(chain.from_iterable(map(self._with_scales, sorted(held.items(), key=_widest_first))))
            for file, held in split_into_files(entries, "model", shard_bytes).items()
        }

    @contextmanager
    def writing(self, folder: Path, device: "Future[torch.device]") -> Iterator[None]:
        """Writes the files while the context's body runs, and waits for them at its end."""
        write_index(self.files, folder)
        with ExitStack() as stack:
            # The workers are the parallelism, so each operator runs on one thread.
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            count = min(_MAX_WORKERS, cores_of_rank(SINGLE_PROCESS))
            workers = ThreadPoolExecutor(count, initializer=torch.set_num_threads, initargs=(1,))
            writers = ThreadPoolExecutor(_MAX_OPEN_FILES)
            # After a failure or an interrupt, the workers stop first, which makes every writer fail at once.
            for pool in (writers, workers):
                stack.callback(pool.shutdown, cancel_futures=True)
            for entries in self.files.values():
                self._results |= dict.fromkeys(entries, self._computed_ahead(entries, workers, device))
            written = [writers.submit(write_files, folder, {name: held}) for name, held in self.files.items()]
            yield
            for file in as_completed(written):
                file.result()

    def _with_scales(self, named: tuple[str, TensorEntry]) -> Iterator[tuple[str, TensorEntry]]:
        yield named
        name, entry = named
        if name in self._fp8_names:
            shape = block_fp8.scale_shape(torch.Size(entry.shape), (block_fp8.BLOCK, block_fp8.BLOCK))
            yield name + block_fp8.SCALE_SUFFIX, TensorEntry(shape, torch.float32, lambda: self._scales[name])

    def _values(self, name: str) -> Iterator[Tensor]:
        """The writer asks for a file's tensors in order, so the file's next results are this tensor's."""
        return islice(self._results[name], sum(1 for _ in self._source.row_ranges(name)))

    def _computed_ahead(
        self, entries: Mapping[str, TensorEntry], workers: Executor, device: "Future[torch.device]"
    ) -> Iterator[Tensor]:
        def submitted() -> Iterator[tuple[str, Future[list[Tensor]]]]:
            for name in filter(self._source.tensors.__contains__, entries):
                stored = torch.atleast_1d(self._source.read_unmerged(name))
                for rows in self._source.row_ranges(name):
                    yield name, workers.submit(self._compute, name, rows, stored[rows], device)

        waiting = submitted()
        ahead = deque(islice(waiting, _RANGES_AHEAD))
        while ahead:
            name, result = ahead.popleft()
            ahead.extend(islice(waiting, 1))
            values, *scales = result.result()
            if scales:
                self._scales[name] += scales
            yield values

    def _compute(
        self, name: str, rows: slice, values: Tensor, device: "Future[torch.device]"
    ) -> list[Tensor]:
        """Returns a range's values as they are stored, followed by their scales if they are FP8."""
        is_fp8 = name in self._fp8_names
        if (is_fp8 or self._source.is_changed(name)) and device.result().type == "cuda":
            # The copy into pinned memory reads the file, which the workers can do side by side.
            values = values.pin_memory().to(device.result(), non_blocking=True)
        values = self._source.merge_rows(name, rows, values)
        require_finite(name, values)
        return list(map(_on_host, block_fp8.quantize(values) if is_fp8 else [values]))


def _widest_first(named: tuple[str, TensorEntry]) -> int:
    """This order aligns every tensor, so the writer keeps it. FP8 data counts as wide as its scales."""
    dtype = named[1].dtype
    return -(torch.float32 if dtype == block_fp8.DTYPE else dtype).itemsize


def _on_host(tensor: Tensor) -> Tensor:
    if not tensor.is_cuda:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
