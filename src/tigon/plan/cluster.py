"""The GPUs that a job runs on, and how much of their memory it may use."""

from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from tigon.ops.library import kernel_path
from tigon.runtime.gpus import Gpu, known_gpus, recognize

GIB = 2**30
NCCL_BYTES = 3 * 2**29  # What a rank's communicators are assumed to take.

CONTEXT_BYTES = 3 * 2**28
# For the allocator's gaps, libraries' workspaces and what the model leaves out.
_MARGIN_BYTES = 2**29
_MARGIN_SHARE = 0.01
_NO_LIMIT = 2**62
_USUAL_NODE = 8
_USUAL_HOST_BYTES = 128 * GIB  # for each GPU
_PINNED_SHARE = 0.7  # of the host's memory
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")
# With less free, something else has a part of the GPU. Above it, small differences must not change a plan.
_ALL_OURS = 0.95


@dataclass(frozen=True)
class Cluster:
    gpu: Gpu
    gpus: int
    node: int  # GPUs in each
    room_bytes: int
    host_bytes: float = _PINNED_SHARE * _USUAL_HOST_BYTES

    @property
    def domain(self) -> int:
        """Fast links end at a node, except in racks that are built as one."""
        return self.gpu.domain if self.gpu.domain > _USUAL_NODE else min(self.node, self.gpu.domain)


def imagined_cluster(gpu: Gpu, gpus: int, node: int | None = None) -> Cluster:
    usual = max(size for size in range(1, _USUAL_NODE + 1) if gpus % size == 0)
    return Cluster(gpu, gpus, node or usual, _less_margin(gpu.memory_gib * GIB - CONTEXT_BYTES))


def gpu_here(device: torch.device) -> Gpu:
    """One that is not listed is taken to be as fast as an H100 or an A100, with its own memory."""
    properties, on_hopper = torch.cuda.get_device_properties(device), kernel_path(device) == "hopper"
    like = known_gpus()["h100" if properties.major >= 9 else "a100"]
    gpu = recognize(properties.name) or like.model_copy(
        update={"name": f"{properties.name} (as {like.name})"}
    )
    return gpu.model_copy(update={"memory_gib": properties.total_memory / GIB, "is_hopper": on_hopper})


def cluster_here(device: torch.device, gpus: int, node: int) -> Cluster | None:
    """None on the CPU, whose memory and time are not planned."""
    if device.type != "cuda":
        return None
    cluster = imagined_cluster(gpu_here(device), gpus, node)
    free = room_on(device) + NCCL_BYTES * (gpus > 1)
    room = cluster.room_bytes if free > _ALL_OURS * cluster.room_bytes else max(0, free)
    return replace(cluster, room_bytes=room, host_bytes=_PINNED_SHARE * _host_bytes() / node)


def room_on(device: torch.device) -> int:
    """The bytes that this process can still allocate, less a margin. The CPU's memory is not planned."""
    if device.type != "cuda":
        return _NO_LIMIT
    free, total = torch.cuda.mem_get_info(device)
    allowed = torch.cuda.get_per_process_memory_fraction(device) * total
    ours = min(allowed, free + torch.cuda.memory_reserved(device))
    return _less_margin(ours) - torch.cuda.memory_allocated(device)


def _less_margin(size: float) -> int:
    return max(0, int(size * (1 - _MARGIN_SHARE)) - _MARGIN_BYTES)


def _host_bytes() -> int:
    total: int = psutil.virtual_memory().total
    try:
        return min(total, int(_CGROUP_LIMIT.read_text()))
    except (OSError, ValueError):  # There is no container, or it has no limit.
        return total
