"""The order of the checks, and which of them still run after a failure. This process never imports torch."""

from collections.abc import Iterator

from tigon.doctor import install
from tigon.doctor.children import Job, run_each
from tigon.doctor.findings import REPORT, Finding, describe, failure
from tigon.doctor.machine import cards_on_the_bus, check_shared_memory


def examine(limit: float) -> Iterator[Finding]:
    """`limit` is the seconds that one step of a child process may take."""
    yield from _guarded("versions", _versions())
    yield from _guarded("doctor", _hardware(limit))


def _guarded(name: str, stage: Iterator[Finding]) -> Iterator[Finding]:
    """The doctor's own dependencies may be what is broken, so each stage imports them itself."""
    try:
        yield from stage
    except Exception as error:
        fix = f"Mend what the error names, or install Tigon again. If it stays, {REPORT}."
        yield failure(name, f"the checks cannot go on: {describe(error)}", fix)


def _versions() -> Iterator[Finding]:
    from tigon.doctor.packages import check_versions

    yield check_versions()


def _hardware(limit: float) -> Iterator[Finding]:
    driver, loaded = run_each([Job("driver", {}), Job("library", {})], limit)
    yield install.judge_driver(driver, cards_on_the_bus())
    yield install.judge_torch(loaded, driver)
    yield (library := install.judge_library(loaded, driver))
    yield check_shared_memory(install.gpus_of_driver(driver))
    if library.status == "skipped":
        yield Finding("kernels", "skipped", "they, the speeds and the gradients need torch")
        return

    from tigon.doctor.devices import is_usable, judge_devices
    from tigon.doctor.ranks import check_ranks

    gpus: list[int | None] = [*range(loaded["torch"].value["gpus"])] or [None]
    jobs = [Job("device", {"gpu": gpu, "has_kernels": library.status == "ok"}) for gpu in gpus]
    devices = dict(zip(gpus, run_each(jobs, limit), strict=True))
    yield from judge_devices(devices)
    if usable := {gpu: outcomes for gpu, outcomes in devices.items() if is_usable(outcomes)}:
        yield from check_ranks(usable, limit)
