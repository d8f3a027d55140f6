"""The job for one rank of a rehearsal, which shares its device with the others."""

import os
from collections.abc import Mapping
from functools import partial

import torch
from rich.console import Console

from tigon.config.load import checked_config
from tigon.data.readers.sources import sources_of
from tigon.doctor.worker import Log
from tigon.parallel.launch import shared_gpu_environment
from tigon.parallel.process_group import join_job
from tigon.runtime.environment import LOOPBACK_ADDRESS
from tigon.train.run import train

CONFIG_NAME = "The rehearsal's config"


def run(
    log: Log, settings: Mapping[str, object], rank: int, size: int, node: int, port: int, memory_bytes: int
) -> None:
    os.environ.update(shared_gpu_environment(rank, size), MASTER_ADDR=LOOPBACK_ADDRESS, MASTER_PORT=str(port))
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    log.require("training", partial(train_quietly, settings, size, node, memory_bytes))


def train_quietly(
    settings: Mapping[str, object], size: int = 1, node: int = 1, memory_bytes: int | None = None
) -> None:
    """Trains alone or as one of `size` ranks. The run plans as if its GPU had only `memory_bytes`."""
    config = checked_config(settings, CONFIG_NAME)
    on_gpu = not config.use_cpu and torch.cuda.is_available()
    if on_gpu and memory_bytes:
        torch.cuda.set_per_process_memory_fraction(memory_bytes / torch.cuda.mem_get_info(0)[1], 0)
    start = partial(train, config, sources_of(config), {}, Console(quiet=True))
    if size == 1:
        start(torch.device("cuda", 0) if on_gpu else torch.device("cpu"))
        return
    with join_job(on_gpu, config.ddp_backend, config.stall_timeout) as (host_group, device):
        host_group.node = node  # Groups are formed as they would be on the job's nodes.
        start(device, host_group)
