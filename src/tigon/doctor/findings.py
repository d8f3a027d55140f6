"""The result of a check, and the fixes for errors that any check may meet."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from tigon.errors import TigonError

Status = Literal["ok", "skipped", "warning", "failed"]

REBUILD = (
    "Install Tigon again on this machine: `TIGON_CUDA=ON pip install --no-cache-dir --force-reinstall "
    "--no-deps .`, or `make clean setup` in a checkout."
)
REPORT = "report it with the output of `tigon doctor --json`"

_KNOWN_ERRORS = {
    "out of memory": "Stop the other processes that `nvidia-smi` lists on this GPU. The checks need 4 GiB.",
    "built for other GPUs": REBUILD,
    "no kernel image": "Tigon or torch has no code for this GPU. Install a torch that has, and build Tigon "
    "with the GPU's compute capability in TIGON_CUDA_ARCHITECTURES.",
    "newer NVIDIA driver": "Update the driver, or install Tigon again with CUDACXX set to an nvcc no newer "
    "than the CUDA version that `nvidia-smi` shows.",
    "unsupported toolchain": "The driver is older than the nvcc that built Tigon. Update the driver.",
    "TIGON_KERNELS is": "Unset TIGON_KERNELS.",
    "uncorrectable": "The hardware reports errors. See `nvidia-smi -q -d ECC,ROW_REMAPPER` and the Xid lines "
    "of `dmesg`, and leave this GPU out with CUDA_VISIBLE_DEVICES.",
    "busy or unavailable": "Another process holds this GPU in exclusive mode. Stop it, or choose other GPUs "
    "with CUDA_VISIBLE_DEVICES.",
    "/dev/shm": "Enlarge /dev/shm: `--shm-size=8g` or `--ipc=host` for Docker.",
    "SIGKILL": "The system probably ran out of memory; `dmesg` says. Free some, or raise the job's limit.",
}


@dataclass(frozen=True)
class Finding:
    """The result of one check. Its fields are the keys of `tigon doctor --json`."""

    check: str
    status: Status
    detail: str
    fix: str = ""
    gpus: tuple[int, ...] = ()  # These are the GPUs that the finding is about.
    figures: dict[str, Any] = field(default_factory=dict)


def failure(check: str, error: str, default_fix: str, gpus: tuple[int, ...] = ()) -> Finding:
    """Returns a failed finding. If the error has a known cause, its fix replaces `default_fix`."""
    fix = next((fix for words, fix in _KNOWN_ERRORS.items() if words in error), default_fix)
    return Finding(check, "failed", error, fix, gpus)


def merge_across_gpus(findings: Iterable[Finding]) -> list[Finding]:
    """Merges the findings that differ only in their GPU."""
    alike: dict[str, Finding] = {}
    for finding in findings:
        key = repr(replace(finding, gpus=()))
        alike[key] = replace(finding, gpus=alike[key].gpus + finding.gpus) if key in alike else finding
    return list(alike.values())


def describe(error: BaseException) -> str:
    """Summarises an error in one line.

    The root cause and the end of a long message are kept, because libraries wrap the cause in errors of their
    own, and NCCL prints it last.
    """
    if isinstance(error, TigonError):
        return str(error)
    cause = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    chain = [error] if cause is error else [error, cause]
    text = " ".join(" From ".join(f"{type(each).__name__}: {each}" for each in chain).split())
    return text if len(text) <= 500 else f"{text[:250]} ... {text[-250:]}"
