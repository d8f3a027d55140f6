"""Local processes in a process group, which run whatever functions a test sends them."""

import multiprocessing
import os
import tempfile
import traceback
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from tigon.parallel.launch import shared_gpu_environment

_SECONDS = 240


def fork_context():
    """Forks from a process that has imported everything and computed nothing, so children start at once."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # Otherwise an import that looks for GPUs keeps them.
    context = multiprocessing.get_context("forkserver")
    modules = ["cli", "demo.model", "parallel.joining", "train.config_file", "train.preflight", "train.run"]
    models = [f"transformers.models.{name}.modeling_{name}" for name in ("qwen3_vl", "qwen3_vl_moe")]
    context.set_forkserver_preload(["pytest", "peft", *models, *(f"tigon.{name}" for name in modules)])
    return context


def no_hidden_gathers():
    """Indexing a sharded weight gathers it whole, by a collective that gloo crashes in on a GPU."""
    refusal = AssertionError("An operator on a sharded weight has called a collective.")
    return mock.patch("torch.distributed.tensor._dispatch.redistribute_local_tensor", side_effect=refusal)


def has_gloo_threads():
    for path in Path("/proc/self/task").glob("*/comm"):
        with suppress(FileNotFoundError, ProcessLookupError):
            if "gloo_runloop" in path.read_text():
                return True
    return False


class Pool:
    def __init__(self, size, backend="gloo"):
        self.size, self.backend = size, backend
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        context = fork_context()
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, size, backend, Path(self._folder.name, "store").as_uri())
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._pipes.append(ours)
            theirs.close()

    @property
    def is_open(self):
        return bool(self._processes)

    def run(self, function, *arguments):
        """Each rank's result. A failure closes the pool, since the others may be waiting for that rank."""
        for pipe in self._pipes:
            pipe.send((function, arguments))
        results = {}
        try:
            while len(results) < self.size:
                ready = wait([pipe for pipe in self._pipes if pipe not in results], _SECONDS)
                assert ready, "the ranks hang"
                for pipe in ready:
                    failure, results[pipe] = pipe.recv()
                    assert not failure, f"rank {self._pipes.index(pipe)} failed:\n{failure}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self._pipes]

    def close(self):
        while self._processes:
            self._processes[-1].kill()
            self._processes.pop().join()
        self._folder.cleanup()


def _serve(pipe, rank, size, backend, store):
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    if backend == "nccl":
        os.environ.update(
            shared_gpu_environment(rank, size), NCCL_MAX_CTAS="4"
        )  # Each channel is slow to connect.
    torch.set_num_threads(1)
    dist.init_process_group(backend, store, world_size=size, rank=rank)
    while True:
        function, arguments = pipe.recv()
        try:
            pipe.send((None, function(*arguments)))
        except Exception:
            pipe.send((traceback.format_exc(), None))
