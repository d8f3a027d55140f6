"""Assesses the driver, torch and Tigon's library, and whether they are compatible."""

import os

from tigon.doctor.children import Outcomes, first_error
from tigon.doctor.findings import REBUILD, Finding, failure

_NO_DEVICE = 100
_DRIVER_FIXES = {
    34: "A toolkit's stub of libcuda is loaded. Take its `stubs` folder out of LD_LIBRARY_PATH.",
    101: "CUDA_VISIBLE_DEVICES names a GPU twice, or one that cannot be used. Correct it.",
    802: "GPUs joined by NVSwitch need nvidia-fabricmanager, of the driver's version. Start that service.",
    803: "The driver's library and kernel module differ. Reboot after an update; in a container, take the "
    "`compat` folder out of LD_LIBRARY_PATH.",
    804: "This GPU cannot use CUDA's `compat` libraries. Take them out of LD_LIBRARY_PATH.",
}
_DEFAULT_DRIVER_FIX = "See `nvidia-smi` and the Xid lines of `dmesg`. Reboot, or install the driver again."
_MIN_DRIVER_VERSIONS = {12: 525, 13: 580}  # The keys are major versions of CUDA.


def driver_gpu_count(outcomes: Outcomes) -> int:
    """Returns how many GPUs the driver offers, or 0 if it failed."""
    return 0 if first_error(outcomes) or not (facts := outcomes["driver"].value) else int(facts["gpus"])


def assess_driver(outcomes: Outcomes, pci_gpus: int) -> Finding:
    """Assesses the driver's report. `pci_gpus` tells a missing driver from a machine with no GPU."""
    if error := first_error(outcomes):
        return failure("driver", error, _DEFAULT_DRIVER_FIX)
    facts, visible = outcomes["driver"].value, os.environ.get("CUDA_VISIBLE_DEVICES")
    if facts and facts["gpus"]:
        detail = f"{facts['release'] or 'loaded'}, for CUDA up to {facts['cuda']}"
        return Finding("driver", "ok", detail, figures=facts)
    hiding = f"CUDA_VISIBLE_DEVICES={visible!r} hides every GPU"
    if visible in ("", "-1"):
        return Finding("driver", "warning", f"{hiding}, so the CPU is checked", "Unset it to check GPUs.")
    if facts and facts["status"] not in (0, _NO_DEVICE):
        detail = f"CUDA does not start: {facts['error']} ({facts['status']})"
        return failure("driver", detail, _DRIVER_FIXES.get(facts["status"], _DEFAULT_DRIVER_FIX))
    if facts and visible is not None:
        return failure("driver", hiding, "Unset it, or give it numbers that `nvidia-smi -L` lists.")
    if pci_gpus:
        cause = "the driver offers none" if facts else "there is no driver (libcuda.so.1)"
        fix = "Install NVIDIA's driver. Start a container with `--gpus all`; ask a scheduler for GPUs."
        return failure("driver", f"the machine has NVIDIA GPUs, but {cause}", fix)
    fix = "Train on a machine with an NVIDIA GPU, from the A100 on."
    return Finding("driver", "warning", "no NVIDIA GPU, so the CPU is checked", fix)


def assess_torch(outcomes: Outcomes, driver: Outcomes) -> Finding:
    """Assesses whether torch loads, and whether it can use the GPUs that the driver offers."""
    if "torch" not in outcomes or outcomes["torch"].error:
        fix = "Install it again: `pip install --force-reinstall torch`."
        return failure("torch", f"it does not load: {first_error(outcomes)}", fix)
    facts = outcomes["torch"].value
    built = f"{facts['version']}, built for " + (f"CUDA {facts['cuda']}" if facts["cuda"] else "the CPU only")
    if facts["gpus"] or not driver_gpu_count(driver):
        return Finding("torch", "ok", built, figures=facts)
    offered = driver["driver"].value["cuda"]
    suitable = f"a build of torch for CUDA {offered} or earlier; pytorch.org gives the command."
    if not facts["cuda"]:
        return failure("torch", f"{built}, but there is a GPU", f"Install {suitable}")
    if (major := _major(facts["cuda"])) > _major(offered):
        wanted = f" to {_MIN_DRIVER_VERSIONS[major]} or later" if major in _MIN_DRIVER_VERSIONS else ""
        detail = f"{built}, but the driver stops at CUDA {offered}"
        return failure("torch", detail, f"Update the driver{wanted}, or install {suitable}")
    fix = "Take other CUDA libraries out of LD_LIBRARY_PATH, or install torch again."
    return failure("torch", f"{built}, cannot use the GPU: {facts['error']}", fix)


def _major(version: str) -> int:
    return int(version.partition(".")[0])


def assess_library(outcomes: Outcomes, driver: Outcomes) -> Finding:
    """Assesses whether libtigon.so loads, and whether it has CUDA kernels where they are needed."""
    if "library" not in outcomes:
        return Finding("library", "skipped", "it needs torch")
    facts, error = outcomes["library"]
    if error:
        return failure("library", f"it does not load: {error}", f"It needs torch 2.10 or later. {REBUILD}")
    if not facts["has_cuda"] and driver_gpu_count(driver):
        return failure("library", "built for the CPU only, but there is a GPU", REBUILD)
    detail = "built with CUDA" if facts["has_cuda"] else "built for the CPU only"
    return Finding("library", "ok", detail, figures=facts)
