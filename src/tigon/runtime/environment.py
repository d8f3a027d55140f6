"""Reads from the environment variables what part this process plays in a job. It does not import torch."""

import os
import sys
from pathlib import Path

from tigon.errors import TigonError

LAUNCHED = "TIGON_LAUNCHED"
KERNELS = "TIGON_KERNELS"
CHECK_KERNELS = "TIGON_CHECK_KERNELS"
LOOPBACK_ADDRESS = "127.0.0.1"
# gloo and NCCL's bootstrap accept connections from anyone, so a job on one node keeps them off the network.
LOOPBACK_INTERFACES = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# A rank takes these unless the user has set them.
NCCL_SETTINGS = {
    # In a CUDA graph, NCCL would register its buffers, which before 2.29.2 fails for expandable segments.
    "NCCL_GRAPH_REGISTER": "0",
    # Otherwise each algorithm allocates at its first use, which may come after free memory has been measured.
    "NCCL_RUNTIME_CONNECT": "0",
    # This bounds the SMs that a collective takes from the GEMMs that overlap it.
    "NCCL_MAX_CTAS": "16",
}


def variable(name: str, default: int | None = None) -> int:
    """Reads a whole number from the environment. Without a default, the variable must be set."""
    value = os.environ.get(name) or default
    if value is None:
        raise TigonError(f"WORLD_SIZE is set, but {name} is not. Start the processes with torchrun.")
    if not str(value).isdecimal():
        raise TigonError(f"{name} is {value!r}, but must be a whole number.")
    return int(value)


def is_rank() -> bool:
    """Whether this process is one of several ranks that have been started already."""
    return not _stands_for_node() and os.environ["WORLD_SIZE"] != "1"


def node_rank() -> int:
    """The number of this node, for a process that is not a rank. A scheduler may give it as RANK."""
    return variable("NODE_RANK", variable("RANK", 0) if variable("NNODES", 1) > 1 else 0)


def processes_to_start(devices: int) -> int:
    """The number of ranks to start on this node, or 0 where this process is to train by itself."""
    count = max(1, variable("NPROC_PER_NODE", devices))
    return count if _stands_for_node() and count * variable("NNODES", 1) > 1 else 0


def nccl_settings() -> dict[str, str]:
    """Returns `NCCL_SETTINGS`, with the user's own value for each that is set."""
    return {name: os.environ.get(name, value) for name, value in NCCL_SETTINGS.items()}


def master_address() -> str:
    """The name or address of rank 0's node."""
    return os.environ.get("MASTER_ADDR") or LOOPBACK_ADDRESS


def is_on_one_node() -> bool:
    """Whether every rank of this rank's job is known to be on this node."""
    if os.environ.get("LOCAL_WORLD_SIZE"):
        return variable("LOCAL_WORLD_SIZE") == variable("WORLD_SIZE")
    return master_address() in (LOOPBACK_ADDRESS, "localhost", "::1") and variable("NNODES", 1) == 1


def _stands_for_node() -> bool:
    """Whether this is the only process that has been started on its node, and so has to start the ranks.

    WORLD_SIZE alone does not tell. Launchers set it for each rank, but many schedulers set it for each
    node, either to the number of nodes or to the number of GPUs in all.
    """
    if not os.environ.get("WORLD_SIZE"):
        return True
    if LAUNCHED in os.environ or "TORCHELASTIC_RUN_ID" in os.environ:
        return False
    size, nodes = variable("WORLD_SIZE"), variable("NNODES", 0)
    if size == nodes:
        return True
    if "LOCAL_RANK" in os.environ:
        return False
    asks_for_processes = variable("NPROC_PER_NODE", 1) > 1
    if asks_for_processes and size > 1 and not nodes:
        raise TigonError(
            f"NPROC_PER_NODE is set, but WORLD_SIZE={size} may count nodes or processes. Set NNODES and "
            "NODE_RANK to start the processes of this node, or LOCAL_RANK if this is one of them."
        )
    return nodes > 1 or asks_for_processes


def kernels_setting() -> str:
    """Returns the kernel path that the user asks for, or "auto"."""
    return os.environ.get(KERNELS) or "auto"


def cache_folder() -> Path:
    """Returns the folder for what Tigon can find out again if it is lost."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tigon")


def python_path() -> str:
    """Returns the PYTHONPATH under which a child process imports the same packages as this one."""
    return os.pathsep.join(map(os.path.abspath, sys.path))
