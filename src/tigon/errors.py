"""The error that users are meant to see."""


class TigonError(ValueError):
    """Bad input. The message names the value and the fix, and the command line prints nothing else."""


class SharedError(TigonError):
    """Every rank of a job raises it at the same point, so they can still act together."""


def is_out_of_memory(error: BaseException) -> bool:
    """Only torch's own GPU allocations have a class for it. The CPU's and the operators' just say so."""
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
