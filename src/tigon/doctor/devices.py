"""Judges each device: what it is, its kernels, and its speed against gpus.toml and its twins."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from tigon.doctor.children import REST, Outcomes, first_error
from tigon.doctor.findings import REPORT, Finding, Status, failure, merged
from tigon.doctor.worker import START
from tigon.runtime.gpus import Gpu, recognize

Devices = Mapping[int | None, Outcomes]  # By GPU. None is the CPU.

# Shares of what such a card should sustain. They are wide, since that is predicted for all but the H100.
_SLOW, _VERY_SLOW = 0.75, 0.5
_BEHIND_ITS_TWIN = 0.85
_FAULTS_SHOWN = 3
_LEAVE_OUT = "leave it out with CUDA_VISIBLE_DEVICES"
_BAD_CARD = f"See the Xid lines of `dmesg`. Reboot, or {_LEAVE_OUT}."
_THROTTLED = (
    "`nvidia-smi -q -d PERFORMANCE,POWER,TEMPERATURE` says what holds its clocks down. Stop other work on "
    "it, restore its power limit and clocks, or improve its cooling. Every rank waits for the slowest."
)


def is_usable(outcomes: Outcomes) -> bool:
    if "device" not in outcomes or outcomes["device"].error:
        return False
    facts = outcomes["device"].value
    return facts is None or facts["capability"][0] >= 8


def reaches_kernels(outcomes: Outcomes) -> bool:
    return "path" in outcomes and not outcomes["path"].error


def entry_for(outcomes: Outcomes) -> Gpu | None:
    """A MIG slice has its card's name, and a part of its speed."""
    facts = outcomes["device"].value
    return None if facts is None or "MIG" in facts["name"] else recognize(facts["name"])


def judge_devices(devices: Devices) -> list[Finding]:
    usable = {gpu: outcomes for gpu, outcomes in devices.items() if is_usable(outcomes)}
    findings = [(gpu, each) for gpu, outcomes in devices.items() for each in _judge_card(outcomes)]
    findings += [(gpu, each) for gpu in usable for each in _judge_kernels(usable[gpu], usable)]
    findings += [(gpu, _judge_speed(usable[gpu], usable)) for gpu in usable]
    return merged(each if gpu is None else replace(each, gpus=(gpu,)) for gpu, each in findings)


def _judge_card(outcomes: Outcomes) -> Iterator[Finding]:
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
    if major == 9 and reaches_kernels(outcomes) and outcomes["path"].value == "portable":
        yield Finding("gpu", "warning", "TIGON_KERNELS turns its tuned kernels off", "Unset TIGON_KERNELS.")


def _kernel_faults(outcomes: Outcomes) -> dict[str, str]:
    """By "path: check", and empty where it passed."""
    return {
        step: error or "; ".join(faults)
        for step, (faults, error) in outcomes.items()
        if ": " in step or step in (START, REST)
    }


def _judge_kernels(outcomes: Outcomes, everyone: Devices) -> Iterator[Finding]:
    if "path" not in outcomes:
        yield Finding("kernels", "skipped", "they need the library")
        return
    if error := outcomes["path"].error:
        yield failure("kernels", error, f"Install Tigon again. If that does not help, {REPORT}.")
        return
    results = _kernel_faults(outcomes)
    paths = [step.partition(":")[0] for step in results]
    if not (faults := {step: fault for step, fault in results.items() if fault}):
        counts = {path: paths.count(path) for path in paths}
        passed = " and ".join(f"{count} on the {path} path" for path, count in counts.items())
        yield Finding("kernels", "ok", f"all match their references: {passed}", figures=counts)
        return
    lines = [f"{len(faults)} of {len(results)} checks fail"]
    lines += [f"{step}: {fault.partition('; ')[0]}" for step, fault in list(faults.items())[:_FAULTS_SHOWN]]
    if len(faults) > _FAULTS_SHOWN:
        lines.append(f"{REST}: {faults[REST]}" if REST in faults else "--json lists the rest")
    if any(
        reaches_kernels(twin) and not any(_kernel_faults(twin).values())
        for twin in _twins(outcomes, everyone)
    ):
        fix = f"A GPU of the same kind passes, so suspect this card. {_BAD_CARD}"
    elif "hopper" in paths and not any(step.startswith("portable") for step in faults):  # It runs first.
        fix = f"Train with TIGON_KERNELS=portable, which passes, and {REPORT}."
    else:
        fix = f"Do not train with this install. Build Tigon again; if that does not help, {REPORT}."
    yield replace(failure("kernels", "\n".join(lines), fix), figures={"faults": faults})


def _twins(outcomes: Outcomes, everyone: Devices) -> list[Outcomes]:
    def name(each: Outcomes) -> str:
        return str((each["device"].value or {}).get("name"))

    return [other for other in everyone.values() if other is not outcomes and name(other) == name(outcomes)]


def _judge_speed(outcomes: Outcomes, everyone: Devices) -> Finding:
    if "speed" not in outcomes:
        return Finding("speed", "skipped", "an earlier check failed")
    speeds, error = outcomes["speed"]
    if error:
        return failure("speed", error, _BAD_CARD)
    digits = 0 if speeds["tflops"] >= 10 else 2
    detail = f"products {speeds['tflops']:,.{digits}f} TFLOP/s, copies {speeds['copy_gb_s']:,.0f} GB/s"
    status: Status = "ok"
    if entry := entry_for(outcomes):
        usual = {"tflops": entry.sustained_flops / 1e12, "copy_gb_s": entry.sustained_bytes_per_second / 1e9}
        shares = [speeds[key] / usual[key] for key in usual]
        detail += f": {shares[0]:.0%} and {shares[1]:.0%} of what is expected"
        status = "failed" if min(shares) < _VERY_SLOW else "warning" if min(shares) < _SLOW else "ok"
        figures = speeds | {f"expected_{key}": value for key, value in usual.items()}
    else:
        detail, figures = f"{detail} (no figures to hold them to)", speeds
    others = [twin["speed"].value for twin in _twins(outcomes, everyone) if "speed" in twin]
    of_best = min((speeds[key] / other[key] for other in others if other for key in speeds), default=1.0)
    if of_best < _BEHIND_ITS_TWIN:
        detail += f"; {1 - of_best:.0%} behind the best GPU of its kind here"
        status = "failed" if status == "failed" or of_best < _VERY_SLOW else "warning"
    return Finding("speed", status, detail, "" if status == "ok" else _THROTTLED, figures=figures)
