"""Turns a failed measurement into the text of its row."""

import traceback

from tigon.bench.results import DOES_NOT_FIT
from tigon.errors import TigonError, is_out_of_memory


def report_failure(error: Exception) -> str:
    """Returns one line. An error that nobody foresaw also prints its traceback to standard error."""
    if is_out_of_memory(error):
        return DOES_NOT_FIT
    first_line = str(error).strip().partition("\n")[0]
    if isinstance(error, TigonError):
        return first_line
    traceback.print_exception(error)
    return f"{type(error).__name__}: {first_line}"
