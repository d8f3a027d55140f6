"""Runs a rank on each GPU, and assesses the collectives between them and their gradients."""

import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from tigon.doctor.children import Job, Outcomes, RankFailure, run_together
from tigon.doctor.devices import Devices, can_run_kernels, listed_gpu
from tigon.doctor.findings import REPORT, Finding, failure

_COLLECTIVES = ("all-reduce", "all-to-all")
# This bounds the relative error of a whole model's gradients in fp32. Another order of summation costs a few
# 1e-6, and a lost sample more than 1e-2.
_GRADIENT_BOUND = 2e-5
# These are shares of a link's peak. Collectives reach 60% to 80%, and PCIe in place of NVLink gives under
# 15%.
_SLOW, _WITHOUT_NVLINK = 0.4, 0.2
_FASTEST_PCIE_GB_S = 64
_BAD_LINKS = (
    "Run again with NCCL_P2P_DISABLE=1. If that passes, turn off PCIe ACS and the IOMMU in the BIOS, or "
    "train with that variable. Otherwise check that `lo` is up, and the Xid lines of `dmesg`."
)
_SLOW_LINKS = (
    "See how `nvidia-smi topo -m` joins the GPUs, and whether `nvidia-smi nvlink -s` shows every link up. "
    "Unset NCCL_P2P_DISABLE and NCCL_SHM_DISABLE."
)
_BAD_IMPORTS = "Install the package that the error names again, in the version made for this torch."


def check_ranks(devices: Devices, timeout: float) -> list[Finding]:
    """Runs and assesses one rank on each GPU, or two ranks on the CPU."""
    gpus = [None, None] if None in devices else list(devices)
    shared = {"size": len(gpus), "has_kernels": all(map(can_run_kernels, devices.values()))}
    with tempfile.TemporaryDirectory() as folder:
        shared_store = shared | {"store": f"file://{Path(folder, 'store')}"}
        jobs = [Job("rank", shared_store | {"gpu": gpu, "rank": rank}) for rank, gpu in enumerate(gpus)]
        return list(assess_ranks(devices, *run_together(jobs, timeout)))


def assess_ranks(
    devices: Devices, ranks: Sequence[Outcomes], rank_failure: RankFailure | None
) -> Iterator[Finding]:
    """Yields the findings on the collectives, on any failed rank, and on the gradients."""

    def values(step: str) -> list[dict[str, float]] | None:
        ended = all(step in rank and not rank[step].error for rank in ranks)
        return [rank[step].value for rank in ranks] if ended else None

    for name in _COLLECTIVES:
        if results := values(name):
            yield _assess_collective(name, results, devices)
    if rank_failure:
        yield _assess_rank_failure(rank_failure, devices, len(ranks))
    if results := values("gradients"):
        yield _assess_gradients(results, devices)
    elif not rank_failure or rank_failure.step != "gradients":
        yield Finding("gradients", "skipped", "an earlier check failed")


def _named(ranks: Sequence[int], devices: Devices) -> str:
    kind, numbers = ("rank", ranks) if None in devices else ("GPU", [list(devices)[rank] for rank in ranks])
    return f"{kind}{'s' * (len(ranks) > 1)} {', '.join(map(str, numbers))}"


def _assess_rank_failure(rank_failure: RankFailure, devices: Devices, size: int) -> Finding:
    step, ranks, error = rank_failure
    check = step if step in (*_COLLECTIVES, "imports", "gradients") else "joining"
    if step == "imports":
        return failure(check, f"transformers or PEFT does not load: {error}", _BAD_IMPORTS)
    fix = _BAD_LINKS if step != "gradients" else f"Fix any other failure first. Otherwise {REPORT}."
    if len(ranks) < size:
        fix = f"Run again without {_named(ranks, devices)}, to tell a bad card from a bad link. {fix}"
    return failure(check, f"{_named(ranks, devices)}: {error}", fix)


def _assess_collective(name: str, results: Sequence[dict[str, float]], devices: Devices) -> Finding:
    if wrong := [rank for rank, result in enumerate(results) if result["wrong"]]:
        return failure(name, f"{_named(wrong, devices)} received wrong values", _BAD_LINKS)
    if len(results) == 1:
        return Finding(name, "ok", "NCCL runs; one GPU has no link to measure")
    speed = min(result["gb_s"] for result in results)
    among = f"{len(results)} {'CPU processes' if None in devices else 'GPUs'}"
    detail, figures = f"{speed:,.1f} GB/s among {among}", {"gb_s": speed}
    entries = [entry for outcomes in devices.values() if (entry := listed_gpu(outcomes))]
    if len(entries) < len(results):
        return Finding(name, "ok", f"{detail} (no reference figure)", figures=figures)
    peak = min(entry.link_gb_s for entry in entries)
    detail, figures = f"{detail}: {speed / peak:.0%} of the link's {peak:g}", figures | {"link_gb_s": peak}
    if speed >= _SLOW * peak:
        return Finding(name, "ok", detail, figures=figures)
    # A PCIe card shares its entry with the NVLink one, and may rightly have no bridge.
    has_nvlink = peak > _FASTEST_PCIE_GB_S and not any(
        "PCIE" in outcomes["device"].value["name"].upper() for outcomes in devices.values()
    )
    is_broken = has_nvlink and speed < _WITHOUT_NVLINK * peak
    return Finding(name, "failed" if is_broken else "warning", detail, _SLOW_LINKS, figures=figures)


def _assess_gradients(results: Sequence[dict[str, float]], devices: Devices) -> Finding:
    alone, summed = (max(result[key] for result in results) for key in ("alone", "summed"))
    allowed = f"and {_GRADIENT_BOUND:g} is allowed"
    if wrong := [rank for rank, result in enumerate(results) if result["alone"] > _GRADIENT_BOUND]:
        detail = f"on {_named(wrong, devices)}, they are {alone:.2g} from stock transformers', {allowed}"
        if len(wrong) < len(results):
            return failure(
                "gradients", detail, "The others agree, so leave it out with CUDA_VISIBLE_DEVICES."
            )
        return failure("gradients", detail, f"Install transformers and Tigon again. If it stays, {REPORT}.")
    if summed > _GRADIENT_BOUND:
        detail = f"summed over the ranks, they are {summed:.2g} from one process's, {allowed}"
        return failure("gradients", detail, _BAD_LINKS)
    if diverged := [rank for rank, result in enumerate(results) if not result["same"]]:
        return failure("gradients", f"{_named(diverged, devices)} got another sum than the first", _BAD_LINKS)
    where = f"on each of {len(results)} ranks and summed" if len(results) > 1 else "on one rank"
    detail = f"within {max(alone, summed):.1g} of one stock process, {where}"
    return Finding("gradients", "ok", detail, figures={"error_alone": alone, "error_summed": summed})
