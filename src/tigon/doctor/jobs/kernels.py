"""The job that compares each kernel's results on one device with those of its reference."""

import os
from collections.abc import Callable
from functools import partial

import torch

from tigon.doctor.worker import Log
from tigon.runtime.environment import KERNELS
from tigon.runtime.timing import synchronize

Steps = dict[str, Callable[[], object]]


def run(log: Log, gpu: int | None, setting: str) -> None:
    device = open_device(gpu)
    log.require("path", partial(path_under, setting, device), loads=True)
    attempt_all(log, kernel_steps(setting, device), device)


def open_device(gpu: int | None) -> torch.device:
    """Selects the GPU, or the CPU for None, with the precision settings that the checks assume."""
    torch.set_num_threads(min(4, torch.get_num_threads()))  # One of these processes runs for each GPU.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    if gpu is None:
        return torch.device("cpu")
    torch.cuda.set_device(gpu)
    return torch.device("cuda", gpu)


def path_under(setting: str, device: torch.device) -> str:
    """Sets TIGON_KERNELS, and returns the kernel path that the device then takes.

    The first call starts the library's CUDA runtime, which refuses an old driver.
    """
    from tigon.ops.library import kernel_path

    os.environ[KERNELS] = setting
    return kernel_path(device)


def kernel_steps(setting: str, device: torch.device) -> Steps:
    """Returns a step named "path: check" for each check of the kernels that this setting selects."""
    from tigon.ops.fp8.state import has_fp8
    from tigon.reference.catalogue import Check, checks_for
    from tigon.reference.compare import faults_among

    def faults_of(check: Check) -> list[str]:
        os.environ[KERNELS] = setting
        torch.manual_seed(0)
        measured = check(device)
        synchronize(device)
        return faults_among(measured)

    path = path_under(setting, device)
    checks = {name: check for name, check in checks_for(path).items() if has_fp8(device) or "fp8" not in name}
    return {f"{path}: {name}": partial(faults_of, check) for name, check in checks.items()}


def attempt_all(log: Log, steps: Steps, device: torch.device) -> None:
    for name, step in steps.items():
        if not log.attempt(name, step) and not _responds(device):
            os._exit(1)  # After a fault in a kernel, CUDA fails everything else in the process.


def _responds(device: torch.device) -> bool:
    try:
        synchronize(device)
    except RuntimeError:
        return False
    return True
