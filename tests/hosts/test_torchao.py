"""Compares MXFP8's bytes with torchao's in a process of its own, since transformers imports it if it can."""

import os
import subprocess
import sys

from support.hosts.environments import ROOT, package_folder


def test_mxfp8_has_torchaos_bytes():
    paths = [str(package_folder("torchao==0.18.0")), *filter(None, [os.environ.get("PYTHONPATH")])]
    ended = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "not gpu", "-k", "torchao", "tests/ops/test_mxfp8.py"],
        cwd=ROOT,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert ended.returncode == 0 and " passed" in ended.stdout and "skipped" not in ended.stdout, ended.stdout
