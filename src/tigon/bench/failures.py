"""Turns a failed measurement into the text of its row."""

import traceback

import torch

from tigon.bench.results import DOES_NOT_FIT
from tigon.errors import TigonError


def report_failure(error: Exception) -> str:
    """Returns one line. An error that nobody foresaw also prints its traceback to standard error."""
    if isinstance(error, torch.OutOfMemoryError):
        return DOES_NOT_FIT
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, TigonError):
        return first_line
    traceback.print_exception(error)
    return f"{type(error).__name__}: {first_line}"
