"""Checks the kernels against their references, the first time that they run on an untested kind of GPU.

The checks run in another process, because they change torch's global state and a faulty kernel can corrupt
the CUDA context. A pass is remembered on disk. A failure is not, since it may be one card's fault.
"""

import hashlib
import json
import os
import subprocess
import sys
import warnings
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import torch

from tigon.errors import TigonError
from tigon.runtime.environment import CHECK_KERNELS, KERNELS, cache_folder, kernels_setting, python_path
from tigon.runtime.gpus import recognize

# Each FP8 recipe is judged apart, so that its faults stop only the runs that use it.
PRECISIONS = ("bf16", "fp8", "mxfp8")
_FAULTS_SHOWN = 3
_NO_HOME_FOLDER = (OSError, RuntimeError)  # Without one, every run repeats the checks.


@dataclass(frozen=True)
class Verdict:
    """What the checks found."""

    # The keys are those of PRECISIONS that have faults. Every run needs the kernels under "bf16".
    faults: dict[str, list[str]] = field(default_factory=dict)
    portable_passes: bool = False
    obstacle: str = ""  # Why the checks could not run, if they could not.


@cache
def require_checked(device: torch.device, library: Path, precision: str) -> None:
    """Raises TigonError if the library's kernels for one of PRECISIONS give wrong results on this GPU."""
    name = torch.cuda.get_device_name(device)
    if os.environ.get(CHECK_KERNELS) == "0" or ((gpu := recognize(name)) and gpu.is_tested):
        return
    with suppress(*_NO_HOME_FOLDER):
        if _record_of_pass(name, library, precision).exists():
            return
    verdict = _run_checks(device, name)
    if verdict.obstacle:
        warnings.warn(f"Tigon could not check its kernels on the {name}: {verdict.obstacle}", stacklevel=1)
        return
    if faults := verdict.faults.get("bf16"):
        way_out = (
            f"Set {KERNELS}=portable, which passes."
            if verdict.portable_passes
            else "Do not train on this GPU with this install."
        )
        raise _refusal(f"Tigon's kernels fail their checks on the {name}", faults, way_out)
    with suppress(*_NO_HOME_FOLDER):
        for passed in set(PRECISIONS) - verdict.faults.keys():
            (record := _record_of_pass(name, library, passed)).parent.mkdir(parents=True, exist_ok=True)
            record.touch()
    if faults := verdict.faults.get(precision):
        subject = f"Tigon's {precision.upper()} kernels fail their checks on the {name}"
        raise _refusal(subject, faults, "Train in bf16, which passes.")


def _record_of_pass(gpu_name: str, library: Path, precision: str) -> Path:
    """Returns the file that marks a pass. Its name changes with anything that changes the kernels."""
    cudnn = None
    with suppress(RuntimeError):  # torch raises if it cannot use the cuDNN that it finds.
        cudnn = torch.backends.cudnn.version()
    facts = (gpu_name, kernels_setting(), str(torch.__version__), cudnn, precision)
    digest = hashlib.sha256(library.read_bytes() + repr(facts).encode())
    return cache_folder() / "checked_kernels" / digest.hexdigest()


@cache
def _run_checks(device: torch.device, name: str) -> Verdict:
    print(f"Tigon has not been tested on the {name}, so it first checks its kernels there.", file=sys.stderr)
    # The doctor is a layer above this one, so it is started as a program and not imported.
    command = [sys.executable, "-P", "-m", "tigon.doctor.first_run", json.dumps(device.index)]
    environment = os.environ | {"PYTHONPATH": python_path()}
    child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if child.returncode != 0:
        return Verdict({"bf16": [f"the checks ended with status {child.returncode}: {child.stderr[-300:]}"]})
    return Verdict(**json.loads(child.stdout.splitlines()[-1]))


def _refusal(subject: str, faults: list[str], way_out: str) -> TigonError:
    shown = "".join(f"\n  {fault}" for fault in faults[:_FAULTS_SHOWN])
    return TigonError(f"{subject}:{shown}\n{way_out} Please report the output of `tigon doctor --json`.")
