"""The job for one device: it describes and times the device, and checks each kernel's results."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tigon.doctor.jobs.kernels import Steps, attempt_all, kernel_steps, open_device, path_under
from tigon.doctor.worker import Log
from tigon.runtime.environment import kernels_setting
from tigon.runtime.timing import Timestamp, synchronize

_RUNS_PER_TIMING = 10


def run(log: Log, gpu: int | None, has_kernels: bool) -> None:
    device = open_device(gpu)
    log.require("device", partial(_describe, device))
    if gpu is not None and torch.cuda.get_device_capability(device)[0] < 8:
        return
    steps: Steps = {"speed": partial(_speeds, device)}
    if has_kernels:
        chosen = kernels_setting()
        log.require("path", partial(path_under, chosen, device), loads=True)
        # Where two settings select the same path, its steps have the same names, and so run once.
        for setting in ("portable", chosen, "auto"):
            steps |= kernel_steps(setting, device)
    attempt_all(log, steps, device)


def _describe(device: torch.device) -> dict[str, Any] | None:
    if device.type == "cpu":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return {
        "name": torch.cuda.get_device_name(device),
        "capability": torch.cuda.get_device_capability(device),
        "memory_gib": total / 2**30,
        "free_gib": free / 2**30,
    }


def _speeds(device: torch.device) -> dict[str, float]:
    """Times a GEMM and a copy.

    They are torch's own kernels, so that a low figure points at the GPU and not at Tigon. The GEMM's operands
    are random, because constant ones would draw too little power.
    """
    on_gpu = device.type == "cuda"
    side, size, seconds = (8192, 2**29, 1.0) if on_gpu else (256, 2**24, 0.05)
    a, b, output = torch.randn(3, side, side, device=device, dtype=torch.bfloat16 if on_gpu else None)
    source, copy = torch.ones(2, size // 4, device=device)
    return {
        "tflops": 2 * side**3 / _seconds(lambda: torch.mm(a, b.T, out=output), device, seconds) / 1e12,
        "copy_gb_s": 2 * size / _seconds(lambda: copy.copy_(source), device, seconds / 4) / 1e9,
    }


def _seconds(work: Callable[[], object], device: torch.device, budget: float) -> float:
    work()
    synchronize(device)
    timings, end = list[float](), time.monotonic() + budget
    while not timings or time.monotonic() < end:
        start = Timestamp(device)
        for _ in range(_RUNS_PER_TIMING):
            work()
        timings.append(start.seconds_until(Timestamp(device)) / _RUNS_PER_TIMING)
    return statistics.median(timings)
