"""Assesses each device: its model, its kernels, and its speed against gpus.toml and identical GPUs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tigon.doctor.children import REMAINING_CHECKS, Outcomes, first_error
from tigon.doctor.findings import REPORT, Finding, Status, failure, merge_across_gpus
from tigon.doctor.worker import START
from tigon.runtime.gpus import Gpu, recognize

Devices = Mapping[int | None, Outcomes]  # The keys are GPU indices, and None is the CPU.

# These are shares of what such a GPU should sustain. They are generous, because that rate is a prediction for
# every GPU but the H100.
_SLOW, _VERY_SLOW = 0.75, 0.5
_BEHIND_IDENTICAL_GPU = 0.85
_FAULTS_SHOWN = 3
_BEST_PATHS = {9: "hopper", 10: "library"}  # The keys are major compute capabilities.
_LEAVE_OUT = "leave it out with CUDA_VISIBLE_DEVICES"
_BAD_CARD = f"See the Xid lines of `dmesg`. Reboot, or {_LEAVE_OUT}."
_THROTTLED = (
    "`nvidia-smi -q -d PERFORMANCE,POWER,TEMPERATURE` says what holds its clocks down. Stop other work on "
    "it, restore its power limit and clocks, or improve its cooling. Every rank waits for the slowest."
)


def is_usable(outcomes: Outcomes) -> bool:
    """Returns whether the device opened, and is the CPU or a GPU of sm_80 or later."""
    if "device" not in outcomes or outcomes["device"].error:
        return False
    facts = outcomes["device"].value
    return facts is None or facts["capability"][0] >= 8


def can_run_kernels(outcomes: Outcomes) -> bool:
    """Returns whether Tigon's library started on the device."""
    return "path" in outcomes and not outcomes["path"].error


def listed_gpu(outcomes: Outcomes) -> Gpu | None:
    """Returns the device's entry in gpus.toml. A MIG slice has none, being slower than its GPU."""
    facts = outcomes["device"].value
    return None if facts is None or "MIG" in facts["name"] else recognize(facts["name"])


def assess_devices(devices: Devices) -> list[Finding]:
    """Returns the findings on every device, with equal findings merged across GPUs."""
    usable = {gpu: outcomes for gpu, outcomes in devices.items() if is_usable(outcomes)}
    findings = [(gpu, each) for gpu, outcomes in devices.items() for each in _assess_gpu(outcomes)]
    findings += [(gpu, each) for gpu in usable for each in _assess_kernels(usable[gpu], usable)]
    findings += [(gpu, _assess_speed(usable[gpu], usable)) for gpu in usable]
    return merge_across_gpus(each if gpu is None else replace(each, gpus=(gpu,)) for gpu, each in findings)


def _assess_gpu(outcomes: Outcomes) -> Iterator[Finding]:
    if "device" not in outcomes or outcomes["device"].error:
        yield failure("gpu", f"it cannot be opened: {first_error(outcomes)}", _BAD_CARD)
        return
    if (facts := outcomes["device"].value) is None:
        return
    major, minor = facts["capability"]
    detail = f"{facts['name']}, sm_{major}{minor}, {facts['memory_gib']:.0f} GiB"
    if not is_usable(outcomes):
        yield failure(
            "gpu", f"{detail}: Tigon needs sm_80 (A100) or later", f"Use another GPU, and {_LEAVE_OUT}."
        )
        return
    yield Finding("gpu", "ok", detail)
    # The doctor's own context takes up to 1 GiB.
    if (used := facts["memory_gib"] - facts["free_gib"]) > 1 + 0.05 * facts["memory_gib"]:
        fix = "Stop the processes that `nvidia-smi` lists. They also lower the speeds that are measured here."
        yield Finding("gpu", "warning", f"{used:.0f} GiB are already in use", fix)
    if can_run_kernels(outcomes) and outcomes["path"].value != _BEST_PATHS.get(major, "portable"):
        yield Finding("gpu", "warning", "TIGON_KERNELS turns its tuned kernels off", "Unset TIGON_KERNELS.")


def kernel_faults(outcomes: Outcomes) -> dict[str, str]:
    """Maps each "path: check" to its fault, which is empty if the check passed."""
    return {
        step: error or "; ".join(faults)
        for step, (faults, error) in outcomes.items()
        if ": " in step or step in (START, REMAINING_CHECKS)
    }


def _assess_kernels(outcomes: Outcomes, devices: Devices) -> Iterator[Finding]:
    if "path" not in outcomes:
        yield Finding("kernels", "skipped", "they need the library")
        return
    if error := outcomes["path"].error:
        yield failure("kernels", error, f"Install Tigon again. If that does not help, {REPORT}.")
        return
    results = kernel_faults(outcomes)
    paths = [step.partition(":")[0] for step in results]
    if not (faults := {step: fault for step, fault in results.items() if fault}):
        counts = {path: paths.count(path) for path in paths}
        passed = " and ".join(f"{count} on the {path} path" for path, count in counts.items())
        yield Finding("kernels", "ok", f"all match their references: {passed}", figures=counts)
        return
    lines = [f"{len(faults)} of {len(results)} checks fail"]
    lines += [f"{step}: {fault.partition('; ')[0]}" for step, fault in list(faults.items())[:_FAULTS_SHOWN]]
    if len(faults) > _FAULTS_SHOWN:
        lines.append(
            f"{REMAINING_CHECKS}: {faults[REMAINING_CHECKS]}"
            if REMAINING_CHECKS in faults
            else "--json lists the rest"
        )
    if any(
        can_run_kernels(other) and not any(kernel_faults(other).values())
        for other in _identical_gpus(outcomes, devices)
    ):
        fix = f"A GPU of the same kind passes, so suspect this card. {_BAD_CARD}"
    # The portable path is checked first, so it has run if another has.
    elif {"hopper", "library"} & set(paths) and not any(step.startswith("portable") for step in faults):
        fix = f"Train with TIGON_KERNELS=portable, which passes, and {REPORT}."
    else:
        fix = f"Do not train with this install. Build Tigon again; if that does not help, {REPORT}."
    yield replace(failure("kernels", "\n".join(lines), fix), figures={"faults": faults})


def _identical_gpus(outcomes: Outcomes, devices: Devices) -> list[Outcomes]:
    def name(each: Outcomes) -> str:
        return str((each["device"].value or {}).get("name"))

    return [other for other in devices.values() if other is not outcomes and name(other) == name(outcomes)]


def _assess_speed(outcomes: Outcomes, devices: Devices) -> Finding:
    if "speed" not in outcomes:
        return Finding("speed", "skipped", "an earlier check failed")
    speeds, error = outcomes["speed"]
    if error:
        return failure("speed", error, _BAD_CARD)
    digits = 0 if speeds["tflops"] >= 10 else 2
    detail = f"GEMMs {speeds['tflops']:,.{digits}f} TFLOP/s, copies {speeds['copy_gb_s']:,.0f} GB/s"
    status: Status = "ok"
    if entry := listed_gpu(outcomes):
        expected = {
            "tflops": entry.sustained_flops / 1e12,
            "copy_gb_s": entry.sustained_bytes_per_second / 1e9,
        }
        shares = [speeds[key] / expected[key] for key in expected]
        detail += f": {shares[0]:.0%} and {shares[1]:.0%} of what is expected"
        status = "failed" if min(shares) < _VERY_SLOW else "warning" if min(shares) < _SLOW else "ok"
        figures = speeds | {f"expected_{key}": value for key, value in expected.items()}
    else:
        detail, figures = f"{detail} (no reference figures)", speeds
    others = [other["speed"].value for other in _identical_gpus(outcomes, devices) if "speed" in other]
    of_best = min((speeds[key] / other[key] for other in others if other for key in speeds), default=1.0)
    if of_best < _BEHIND_IDENTICAL_GPU:
        detail += f"; {1 - of_best:.0%} behind the best GPU of its kind here"
        status = "failed" if status == "failed" or of_best < _VERY_SLOW else "warning"
    return Finding("speed", status, detail, "" if status == "ok" else _THROTTLED, figures=figures)
