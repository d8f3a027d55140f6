"""The GPUs that a job runs on, and how much of their memory it may use."""

from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from tigon.ops.library import kernel_path
from tigon.runtime.environment import NCCL_SETTINGS, variable
from tigon.runtime.gpus import Gpu, known_gpus, recognize

GIB = 2**30
NCCL_BYTES = 3 * 2**29  # What a rank's communicators are assumed to take.
CONTEXT_BYTES = 3 * 2**28  # What the CUDA context takes.

# The margin covers fragmentation, libraries' workspaces, and whatever the memory model leaves out.
_MARGIN_BYTES = 2**29
_MARGIN_SHARE = 0.01
_NO_LIMIT = 2**62
_USUAL_NODE = 8
_USUAL_HOST_BYTES = 128 * GIB  # For each GPU.
PINNED_SHARE = 0.7  # The share of host memory that offloading may pin.
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
# With a smaller share free, another process uses the GPU. Above it, small differences must not change a plan.
_EXCLUSIVE_SHARE = 0.95


@dataclass(frozen=True)
class Cluster:
    """Identical GPUs, and the device and host memory that a job may use for each."""

    gpu: Gpu
    gpus: int
    node: int  # The GPUs in each node.
    memory_budget: int
    host_bytes: float = PINNED_SHARE * _USUAL_HOST_BYTES

    @property
    def domain(self) -> int:
        """The GPUs that fast links join. NVLink ends at the node, except in racks that are built as one."""
        return self.gpu.domain if self.gpu.domain > _USUAL_NODE else min(self.node, self.gpu.domain)


def nccl_blocks() -> int:
    """The most blocks in one of NCCL's kernels, each of which holds an SM."""
    return variable("NCCL_MAX_CTAS", int(NCCL_SETTINGS["NCCL_MAX_CTAS"]))


def hypothetical_cluster(gpu: Gpu, gpus: int, node: int | None = None) -> Cluster:
    """Returns a cluster of idle GPUs of this kind. By default a node has as many as divide, up to 8."""
    usual = max(size for size in range(1, _USUAL_NODE + 1) if gpus % size == 0)
    return Cluster(gpu, gpus, node or usual, _less_margin(gpu.memory_gib * GIB - CONTEXT_BYTES))


def local_gpu(device: torch.device) -> Gpu:
    """Describes a local GPU. An unlisted one is taken to be as fast as an H100 or an A100."""
    properties = torch.cuda.get_device_properties(device)
    like = known_gpus()["h100" if properties.major >= 9 else "a100"]
    gpu = recognize(properties.name) or like.model_copy(
        update={"name": f"{properties.name} (as {like.name})"}
    )
    return gpu.model_copy(
        update={"memory_gib": properties.total_memory / GIB, "kernel_path": kernel_path(device)}
    )


def local_cluster(device: torch.device, gpus: int, node: int, loaded_bytes: int = 0) -> Cluster | None:
    """Describes the cluster as this rank finds it. It is None on the CPU, where nothing is planned.

    `loaded_bytes` are the job's own weights, if they are on the GPU already.
    """
    if device.type != "cuda":
        return None
    cluster = hypothetical_cluster(local_gpu(device), gpus, node)
    free = available_memory(device) + loaded_bytes + NCCL_BYTES * (gpus > 1)
    budget = cluster.memory_budget if free > _EXCLUSIVE_SHARE * cluster.memory_budget else max(0, free)
    return replace(cluster, memory_budget=budget, host_bytes=PINNED_SHARE * _host_bytes() / node)


def available_memory(device: torch.device) -> int:
    """Returns the bytes that this process can still allocate, less a margin. On the CPU there is no limit."""
    if device.type != "cuda":
        return _NO_LIMIT
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    usable = min(allowed, free + torch.cuda.memory_reserved(device))
    return _less_margin(usable) - torch.cuda.memory_allocated(device)


def _less_margin(size: float) -> int:
    return max(0, int(size * (1 - _MARGIN_SHARE)) - _MARGIN_BYTES)


def _host_bytes() -> int:
    total: int = psutil.virtual_memory().total
    try:
        return min(total, int(_CGROUP_LIMIT.read_text()))
    except (OSError, ValueError):  # There is no container, or it has no limit.
        return total
