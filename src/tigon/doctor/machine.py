"""What the system's files say: the room in /dev/shm, and the cards on the bus."""

import shutil
from contextlib import suppress
from pathlib import Path

from tigon.doctor.findings import Finding

_SHARED_MEMORY = Path("/dev/shm")
# Docker gives 64 MiB in all, which NCCL's buffers outgrow. Its guide asks for 1 GiB.
_LEAST_MIB_A_GPU, _AMPLE_MIB = 64, 512
_PCI_DEVICES = Path("/sys/bus/pci/devices")


def check_shared_memory(gpus: int) -> Finding:
    free = shutil.disk_usage(_SHARED_MEMORY).free // 2**20 if _SHARED_MEMORY.is_dir() else 0
    detail, figures = f"{free:,} MiB free", {"free_mib": free}
    fix = "Give Docker `--shm-size=8g` or `--ipc=host`; in Kubernetes, mount an emptyDir of medium Memory."
    if gpus > 1 and free < gpus * _LEAST_MIB_A_GPU:
        detail += f", and NCCL may need {gpus * _LEAST_MIB_A_GPU} for {gpus} GPUs"
        return Finding("/dev/shm", "failed", detail, fix, figures=figures)
    if free < _AMPLE_MIB:
        detail += ", which NCCL or another trainer's DataLoader workers may outgrow"
        return Finding("/dev/shm", "warning", detail, fix, figures=figures)
    return Finding("/dev/shm", "ok", detail, figures=figures)


def cards_on_the_bus() -> int:
    """NVIDIA's display and 3D controllers, which show even with no driver."""
    count = 0
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
            count += vendor.startswith("0x10de") and kind.startswith("0x03")
    return count
