"""Checks that read system files: the free space in /dev/shm, and the GPUs on the PCI bus."""

import shutil
from contextlib import suppress
from pathlib import Path

from tigon.doctor.findings import Finding

_SHARED_MEMORY = Path("/dev/shm")
# Docker gives 64 MiB in all, which NCCL's buffers outgrow. Its guide asks for 1 GiB.
_MIN_MIB_PER_GPU, _AMPLE_MIB = 64, 512
_PCI_DEVICES = Path("/sys/bus/pci/devices")


def check_shared_memory(gpus: int) -> Finding:
    """Checks that /dev/shm has enough free space for NCCL and for DataLoader workers."""
    free = shutil.disk_usage(_SHARED_MEMORY).free // 2**20 if _SHARED_MEMORY.is_dir() else 0
    detail, figures = f"{free:,} MiB free", {"free_mib": free}
    fix = "Give Docker `--shm-size=8g` or `--ipc=host`; in Kubernetes, mount an emptyDir of medium Memory."
    if gpus > 1 and free < gpus * _MIN_MIB_PER_GPU:
        detail += f", and NCCL may need {gpus * _MIN_MIB_PER_GPU} for {gpus} GPUs"
        return Finding("/dev/shm", "failed", detail, fix, figures=figures)
    if free < _AMPLE_MIB:
        detail += ", which NCCL or another trainer's DataLoader workers may outgrow"
        return Finding("/dev/shm", "warning", detail, fix, figures=figures)
    return Finding("/dev/shm", "ok", detail, figures=figures)


def count_pci_gpus() -> int:
    """Counts NVIDIA's display and 3D controllers, which are listed even without a driver."""
    count = 0
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            count += vendor.startswith("0x10de") and kind.startswith("0x03")
    return count
