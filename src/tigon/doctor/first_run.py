"""The program behind tigon.ops.first_run. It checks one device's kernels, and prints a verdict as JSON."""

import json
import sys

from tigon.doctor.children import Job, Outcomes, run_each
from tigon.doctor.devices import kernel_faults
from tigon.runtime.environment import kernels_setting

_STEP_SECONDS = 60
# These errors say nothing about the kernels.
_OBSTACLES = ("out of memory", "busy or unavailable")


def _faults_under(setting: str, gpu: int | None) -> dict[str, str]:
    outcomes: Outcomes = run_each([Job("kernels", {"gpu": gpu, "setting": setting})], _STEP_SECONDS)[0]
    faults = kernel_faults(outcomes) | ({"path": outcomes["path"].error} if "path" in outcomes else {})
    return {step: fault.partition("; ")[0] for step, fault in faults.items() if fault}


def verdict(gpu: int | None) -> dict[str, object]:
    """Returns the fields of a `Verdict` for the kernels that the environment selects on a GPU, or the CPU."""
    faults = _faults_under(setting := kernels_setting(), gpu)
    if obstacle := next((each for each in faults.values() if any(word in each for word in _OBSTACLES)), ""):
        return {"obstacle": obstacle}
    lines = [f"{step}: {fault}" for step, fault in faults.items()]
    fp8_faults = [line for step, line in zip(faults, lines, strict=True) if "fp8" in step]
    other_faults = [line for line in lines if line not in fp8_faults]
    may_fall_back = bool(other_faults) and setting != "portable"
    return {
        "faults": other_faults,
        "fp8_faults": fp8_faults,
        "portable_passes": may_fall_back and all("fp8" in step for step in _faults_under("portable", gpu)),
    }


if __name__ == "__main__":
    print(json.dumps(verdict(json.loads(sys.argv[1]))))
