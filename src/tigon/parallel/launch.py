"""Starts a process for each GPU of this node, and supervises them.

torchrun would kill them 30 s after passing on a signal, which is too soon for a large checkpoint.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore

from tigon.errors import TigonError
from tigon.parallel.watchdog import FAILURE_KEY
from tigon.runtime.environment import (
    LAUNCHED,
    LOOPBACK_ADDRESS,
    LOOPBACK_INTERFACES,
    master_address,
    nccl_settings,
    node_rank,
    variable,
)

_DEFAULT_PORT = 29500
_GRACE_SECONDS = 5.0


def open_store(port: int, timeout: float, *, serves: bool, on_loopback: bool) -> Store:
    """Connects to the job's key-value store, or starts it if this process `serves` it."""
    return _for_this_attempt(_connect(port, timeout, serves=serves, on_loopback=on_loopback))


def shared_gpu_environment(rank: int, size: int) -> dict[str, str]:
    """Returns the variables under which `size` ranks run NCCL on one GPU. Set them before NCCL starts.

    NCCL refuses two ranks on one GPU of one host, so each rank claims to be on a host of its own. They then
    talk through loopback sockets and share the GPU by time slices, which shows results but no speed.
    """
    ranks = {"RANK": str(rank), "LOCAL_RANK": "0", "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    host = {"NCCL_HOSTID": f"tigon-rank-{rank}", "NCCL_IB_DISABLE": "1"}
    return ranks | host | LOOPBACK_INTERFACES | nccl_settings()


def launch(arguments: Sequence[str], processes: int, timeout: float) -> None:
    """Runs `tigon` with the arguments in each process. NNODES, NODE_RANK and MASTER_* connect nodes."""
    nodes, node = variable("NNODES", 1), node_rank()
    if node >= nodes or (nodes > 1 and not os.environ.get("MASTER_ADDR")):
        raise TigonError(
            f"With NNODES={nodes}, set NODE_RANK below that, and MASTER_ADDR to node 0's address."
        )
    port = variable("MASTER_PORT", _DEFAULT_PORT if nodes > 1 else 0)
    server = _connect(port, timeout, serves=node == 0, on_loopback=nodes == 1)
    shared = {"OMP_NUM_THREADS": max(1, len(os.sched_getaffinity(0)) // processes), **os.environ}
    shared |= {LAUNCHED: 1, "MASTER_PORT": server.port, "WORLD_SIZE": nodes * processes}
    shared |= {"LOCAL_WORLD_SIZE": processes}
    workers = {
        rank: subprocess.Popen(
            [sys.executable, "-m", "tigon", *arguments],
            env={k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank % processes}).items()},
            stdin=subprocess.DEVNULL,
            start_new_session=True,  # Or Ctrl-C would reach each twice.
        )
        for rank in range(node * processes, (node + 1) * processes)
    }

    def forward_signal(number: int, frame: object) -> None:
        for worker in workers.values():
            worker.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # As in a single process, an ignored SIGHUP stays ignored, for nohup. An ignored SIGINT does not,
        # because a script's background jobs all start that way.
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, forward_signal)
    try:
        _supervise(workers, _for_this_attempt(server))
    finally:
        for worker in workers.values():
            worker.kill()
            worker.wait()
    if nodes > 1 and node == 0:
        time.sleep(_GRACE_SECONDS)  # The other nodes' ranks may still be leaving the store.
    if status := max(worker.returncode for worker in workers.values()):
        raise SystemExit(status)


def _supervise(workers: dict[int, "subprocess.Popen[bytes]"], store: Store) -> None:
    """Waits for the workers, and raises if one fails. A status above 128 is a requested stop."""
    while True:
        statuses = {rank: worker.poll() for rank, worker in workers.items()}
        if failed := [(rank, status) for rank, status in statuses.items() if status and status <= 128]:
            break
        if None not in statuses.values():
            return
        time.sleep(0.1)
    rank, status = min(failed, key=lambda each: each[1])
    how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"ended with status {status}"
    cause = f"Rank {rank} on {socket.gethostname()} {how}"
    try:
        cause = store.compare_set(FAILURE_KEY, "", cause).decode()
    except dist.DistError:
        cause = "The launcher of rank 0 has died"
    deadline = time.monotonic() + _GRACE_SECONDS  # Other nodes have yet to read the cause.
    for worker in workers.values():
        with suppress(subprocess.TimeoutExpired):
            worker.wait(max(0.0, deadline - time.monotonic()))
    raise TigonError(cause)


def _connect(port: int, timeout: float, *, serves: bool, on_loopback: bool) -> TCPStore:
    address = LOOPBACK_ADDRESS if on_loopback else master_address()
    try:
        descriptor = None
        if serves and on_loopback:  # By itself, TCPStore listens on every interface, whatever it is given.
            listener = socket.create_server((address, port))
            port, descriptor = listener.getsockname()[1], listener.detach()
        limit = timedelta(seconds=timeout)
        return TCPStore(
            address, port, None, serves, limit, wait_for_workers=False, master_listen_fd=descriptor
        )
    except (dist.DistError, TypeError, OSError, OverflowError) as error:
        cause = str(error).partition("\n")[0]
        what = f"Cannot listen on port {port}" if serves else f"Rank 0 does not answer at {address}:{port}"
        raise TigonError(f"{what} ({cause}). Check MASTER_ADDR and MASTER_PORT.") from error


def _for_this_attempt(store: Store) -> Store:
    """Keeps each attempt's keys apart, since torchrun reuses its store when it restarts the processes."""
    return PrefixStore(f"tigon/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)
