"""The errors that users are meant to see."""


class TigonError(ValueError):
    """Bad input. The message names the value and the fix, and the command line prints nothing else."""


class SharedError(TigonError):
    """An error that every rank of a job raises at the same point, so that they can still act together."""


def is_out_of_memory(error: BaseException) -> bool:
    """Returns whether an allocation failed.

    Only torch's GPU allocator raises a class of its own, so other failures are recognised by their text.
    """
    says_so = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return says_so or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
