"""Runs the checks in order, and skips those that a failure rules out. This process never imports torch."""

from collections.abc import Iterator

from tigon.doctor import install
from tigon.doctor.children import Job, run_each
from tigon.doctor.findings import REPORT, Finding, describe, failure
from tigon.doctor.machine import check_shared_memory, count_pci_gpus


def run_checks(timeout: float) -> Iterator[Finding]:
    """Yields each finding as soon as it is known. One step of a child may take `timeout` seconds."""
    yield from _guarded("versions", _versions())
    yield from _guarded("doctor", _hardware(timeout))


def _guarded(name: str, findings: Iterator[Finding]) -> Iterator[Finding]:
    """Reports an exception as a failed check.

    The doctor's own dependencies may be what is broken, so each group of checks imports them itself.
    """
    try:
        yield from findings
    except Exception as error:
        fix = f"Fix what the error names, or install Tigon again. If it stays, {REPORT}."
        yield failure(name, f"the checks cannot go on: {describe(error)}", fix)


def _versions() -> Iterator[Finding]:
    from tigon.doctor.packages import check_versions

    yield check_versions()


def _hardware(timeout: float) -> Iterator[Finding]:
    driver, loaded = run_each([Job("driver", {}), Job("library", {})], timeout)
    yield install.assess_driver(driver, count_pci_gpus())
    yield install.assess_torch(loaded, driver)
    yield (library := install.assess_library(loaded, driver))
    yield check_shared_memory(install.driver_gpu_count(driver))
    if library.status == "skipped":
        yield Finding("kernels", "skipped", "they, the speeds and the gradients need torch")
        return

    from tigon.doctor.devices import assess_devices, is_usable
    from tigon.doctor.ranks import check_ranks

    gpus: list[int | None] = [*range(loaded["torch"].value["gpus"])] or [None]
    jobs = [Job("device", {"gpu": gpu, "has_kernels": library.status == "ok"}) for gpu in gpus]
    devices = dict(zip(gpus, run_each(jobs, timeout), strict=True))
    yield from assess_devices(devices)
    if usable := {gpu: outcomes for gpu, outcomes in devices.items() if is_usable(outcomes)}:
        yield from check_ranks(usable, timeout)
