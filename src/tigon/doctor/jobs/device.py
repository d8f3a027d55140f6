"""The job for one device: it describes and times the device, and checks each kernel's results."""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from tigon.doctor.worker import Log
from tigon.runtime.timing import Timestamp, synchronize

_RUNS_PER_TIMING = 10


def run(log: Log, gpu: int | None, has_kernels: bool) -> None:
    device = open_device(gpu)
    log.require("device", partial(_describe, device))
    major = None if gpu is None else torch.cuda.get_device_capability(device)[0]
    if major is not None and major < 8:
        return
    steps: dict[str, Callable[[], object]] = {"speed": partial(_speeds, device)}
    if has_kernels:
        log.require("path", partial(_kernel_path, device), loads=True)
        for path in ["cpu"] if major is None else ["portable", "hopper"] if major == 9 else ["portable"]:
            steps |= _kernel_steps(device, path)
    for name, step in steps.items():
        if not log.attempt(name, step) and not _responds(device):
            os._exit(1)  # After a fault in a kernel, CUDA fails everything else in the process.


def open_device(gpu: int | None) -> torch.device:
    """Selects the GPU, or the CPU for None, with the precision settings that the checks assume."""
    torch.set_num_threads(min(4, torch.get_num_threads()))  # One of these processes runs for each GPU.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    if gpu is None:
        return torch.device("cpu")
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def _responds(device: torch.device) -> bool:
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True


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


def _kernel_path(device: torch.device) -> str:
    """Returns the kernel path. This starts the library's CUDA runtime, which refuses an old driver."""
    from tigon.ops.library import kernel_path

    return kernel_path(device)


def _kernel_steps(device: torch.device, path: str) -> dict[str, Callable[[], object]]:
    from tigon.ops.fp8.state import has_fp8
    from tigon.reference.catalogue import Check, checks_for
    from tigon.reference.compare import faults_among

    def faults_of(check: Check) -> list[str]:
        os.environ["TIGON_KERNELS"] = "portable" if path == "portable" else "auto"
        if (taken := _kernel_path(device)) != path:
            raise RuntimeError(f"the library takes the {taken} path")
        torch.manual_seed(0)
        gaps = check(device)
        synchronize(device)
        return faults_among(gaps)

    checks = {name: check for name, check in checks_for(path).items() if has_fp8(device) or "fp8" not in name}
    return {f"{path}: {name}": partial(faults_of, check) for name, check in checks.items()}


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
