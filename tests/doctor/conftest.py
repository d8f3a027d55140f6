"""Fixtures that inject faults into the doctor's child processes, and hide the GPUs from them."""

import sys
import textwrap
from pathlib import Path

import pytest
import torch

from tigon.doctor import children


@pytest.fixture
def plant(monkeypatch):
    """Makes each of the doctor's child processes run some code first. It sees its job as `request`."""

    def install(code):
        head = "import json, os, signal, sys, time; request = json.loads(sys.argv[1])"
        program = f"{head}\n{textwrap.dedent(code)}\nfrom tigon.doctor.worker import main; main()"
        monkeypatch.setattr(children, "WORKER", [sys.executable, "-c", program])

    return install


@pytest.fixture
def no_gpu(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    if not Path(torch.__cached__).exists():
        # Each child would spend most of its time compiling torch and transformers again.
        monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
