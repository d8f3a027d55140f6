"""Reports a failed measurement in its own result, so that it does not cost the others."""

import sys
import traceback
from collections.abc import Callable
from contextlib import redirect_stdout

import torch

from tigon.bench.device import kernel_path_of
from tigon.bench.results import DOES_NOT_FIT, Measurement, Metrics
from tigon.errors import TigonError, is_out_of_memory
from tigon.runtime.timing import device_name, release_memory, reset_peak_memory


def attempt(
    workload: str, system: str, device: torch.device, measure: Callable[[], Metrics], **labels: object
) -> Measurement:
    """Runs `measure` on an emptied device. `labels` tell apart the results of one workload and system."""
    release_memory(device)
    reset_peak_memory(device)
    metrics, error = {}, None
    kernel_path = kernel_path_of(system, device)
    try:
        with redirect_stdout(sys.stderr):  # Standard output carries only results, whatever a library prints.
            metrics = measure()
    except Exception as raised:
        error = report_failure(raised)
    profile = metrics.pop("profile", None)
    return Measurement(workload, system, device_name(device), kernel_path, labels | metrics, profile, error)


def report_failure(error: Exception) -> str:
    """Describes the error in one line. An unexpected one also prints its traceback to standard error."""
    if is_out_of_memory(error):
        return DOES_NOT_FIT
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, TigonError):
        return first_line
    traceback.print_exception(error)
    return f"{type(error).__name__}: {first_line}"
