"""Joins the job that torchrun, Slurm's srun through it, or Tigon's own launcher has started."""

import faulthandler
import gc
import os
import socket
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from tigon.errors import SharedError, TigonError
from tigon.parallel.launch import open_store
from tigon.parallel.network import choose_gloo_interface
from tigon.parallel.watchdog import Watchdog
from tigon.runtime.environment import (
    LAUNCHED,
    LOOPBACK_INTERFACES,
    is_on_one_node,
    nccl_settings,
    variable,
)
from tigon.runtime.host_group import COLLECTIVE_TIMEOUT, DistributedHostGroup, HostGroup


@contextmanager
def join_job(on_gpu: bool, backend: str | None, timeout: float) -> Iterator[tuple[HostGroup, torch.device]]:
    """Makes this process a rank, and yields the job's host group and this rank's device.

    A failure inside ends every rank's process, with one message.
    """
    faulthandler.enable(2)  # The other ranks can tell which rank has crashed, but not where.
    size, rank = variable("WORLD_SIZE"), variable("RANK")
    if rank >= size:
        raise TigonError(f"RANK is {rank}, but must be below WORLD_SIZE, which is {size}.")
    by_tigon = LAUNCHED in os.environ
    agent_has_store = by_tigon or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    os.environ.update(nccl_settings())
    if on_one_node := is_on_one_node():
        os.environ.update(LOOPBACK_INTERFACES)
    # Where torchrun serves the store, it has chosen the address.
    on_loopback = on_one_node and (by_tigon or not agent_has_store)
    connect = partial(open_store, variable("MASTER_PORT"), timeout, on_loopback=on_loopback)
    store = connect(serves=rank == 0 and not agent_has_store)
    store_owner = "The launcher of rank 0" if agent_has_store else "Rank 0"
    # The watchdog gets its own connection, since one that waits for a key is locked meanwhile.
    watchdog = Watchdog(connect(serves=False), rank, size, timeout, store_owner, prints=not by_tigon)
    own_name = f"Rank {rank} on {socket.gethostname()}"
    try:
        device = _device(on_gpu, backend, rank)
        backend = backend or ("nccl" if on_gpu else "gloo")
        # The watchdog should time out first, because it names the rank that has not joined.
        store.set_timeout(timedelta(seconds=2 * timeout + 60))
        if not on_one_node:
            choose_gloo_interface(store, rank, size)
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
        host_group = DistributedHostGroup(variable("LOCAL_WORLD_SIZE", size))
        watchdog.count_gathers = lambda: host_group.gathers
        exit_request = None
        try:
            yield host_group, device
        except SystemExit as request:
            exit_request = request
            traceback.clear_frames(request.__traceback__)
        # Garbage from the job still holds its groups, whose threads can abort the process while Python exits.
        gc.collect()
        host_group.gather(None)
        watchdog.stop()
        host_group.gather(None)  # Only after this barrier may the store close.
    except SharedError as error:
        watchdog.fail(str(error))
    except (TigonError, OSError) as error:
        watchdog.fail(f"{own_name}: {error}")
    except KeyboardInterrupt:
        watchdog.fail(f"{own_name} was interrupted")
    except Exception as error:
        watchdog.fail(
            f"{own_name} has failed:\n{''.join(traceback.format_exception(error))}", may_be_another=True
        )
    dist.destroy_process_group()
    if exit_request:
        raise exit_request


def _device(on_gpu: bool, backend: str | None, rank: int) -> torch.device:
    if not on_gpu:
        if backend == "nccl":
            raise TigonError("ddp_backend: nccl needs GPUs. Remove the key.")
        return torch.device("cpu")
    index, count = variable("LOCAL_RANK", rank), torch.cuda.device_count()
    if index >= count and backend != "gloo":
        raise TigonError(
            f"It is process {index + 1} on a node with {count} GPUs. Start one for each GPU, or set "
            "ddp_backend: gloo to let them share."
        )
    torch.cuda.set_device(index % count)
    return torch.device("cuda", index % count)
