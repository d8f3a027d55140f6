"""Fixtures for the whole suite: the shared data folder, and the kernel paths."""

import os
from pathlib import Path

import pytest

# Read when torch loads. Spinning threads make small operators many times slower on cores that are shared.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import torch

from support.devices import LIBRARY, PORTABLE, TUNED

pytest_plugins = ["support.fixtures"]


def pytest_configure():
    # TF32 keeps 10 bits of mantissa, far too few for the fp32 bounds.
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.allow_tf32 = False
    # As in `tigon train`. Set here so that it does not depend on which test came first.
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    if workers := os.environ.get("PYTEST_XDIST_WORKER_COUNT"):
        # References run on the CPU, and every worker would otherwise take all of its cores.
        torch.set_num_threads(max(1, min(2, torch.get_num_threads() // int(workers))))


@pytest.fixture(scope="session")
def shared():
    """The folder of published configs, tokenizers and data sets that lies beside the repository."""
    folder = Path(os.environ.get("TIGON_SHARED") or Path(__file__).resolve().parents[2] / "shared")
    if not folder.is_dir():
        pytest.skip(f"needs the shared data folder: {folder} is absent (set TIGON_SHARED)")
    return folder


def _select_kernels(path, monkeypatch):
    if path in ("portable", "library"):
        monkeypatch.setenv("TIGON_KERNELS", path)
    else:
        monkeypatch.delenv("TIGON_KERNELS", raising=False)
    return torch.device("cpu") if path == "cpu" else torch.device("cuda", 0)


@pytest.fixture(params=["cpu", TUNED, PORTABLE, LIBRARY])
def device(request, monkeypatch):
    """Runs a test on the CPU and on each kernel path of the GPU."""
    return _select_kernels(request.param, monkeypatch)


@pytest.fixture(params=[TUNED, PORTABLE, LIBRARY])
def gpu_device(request, monkeypatch):
    """Runs a test on each kernel path of the GPU."""
    return _select_kernels(request.param, monkeypatch)
