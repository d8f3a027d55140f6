"""The program behind tigon.ops.first_run. It checks one device's kernels, and prints a verdict as JSON."""

import json
import sys
from collections import defaultdict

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


def _precision_of(step: str) -> str:
    return next((recipe for recipe in ("mxfp8", "fp8") if recipe in step), "bf16")


def verdict(gpu: int | None) -> dict[str, object]:
    """Returns the fields of a `Verdict` for the kernels that the environment selects on a GPU, or the CPU."""
    faults = _faults_under(setting := kernels_setting(), gpu)
    if obstacle := next((each for each in faults.values() if any(word in each for word in _OBSTACLES)), ""):
        return {"obstacle": obstacle}
    by_precision = defaultdict(list)
    for step, fault in faults.items():
        by_precision[_precision_of(step)].append(f"{step}: {fault}")
    may_fall_back = "bf16" in by_precision and setting != "portable"
    portable_passes = may_fall_back and "bf16" not in map(_precision_of, _faults_under("portable", gpu))
    return {"faults": dict(by_precision), "portable_passes": portable_passes}


if __name__ == "__main__":
    print(json.dumps(verdict(json.loads(sys.argv[1]))))
