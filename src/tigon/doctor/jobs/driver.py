"""The job that queries the driver directly, since a broken or CPU-only torch only reports no GPU."""

import ctypes
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tigon.doctor.worker import Log


def run(log: Log) -> None:
    log.require("driver", query_driver)


def query_driver() -> dict[str, Any] | None:
    """Returns the driver's versions, GPU count and cuInit status, or None if there is no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    cuda, count, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
    driver.cuDriverGetVersion(ctypes.pointer(cuda))
    if status := driver.cuInit(0):
        driver.cuGetErrorName(status, ctypes.pointer(name))
    else:
        driver.cuDeviceGetCount(ctypes.pointer(count))
    release = None
    with suppress(OSError):
        release = re.search(r"\b\d{3,}\.[\d.]+", Path("/proc/driver/nvidia/version").read_text())
    return {
        "release": release and release.group(),
        "cuda": f"{cuda.value // 1000}.{cuda.value % 1000 // 10}",
        "status": status,
        "error": (name.value or b"").decode(),
        "gpus": count.value,
    }
