"""The error that users are meant to see."""


class TigonError(ValueError):
    """Bad input. The message names the value and the fix, and the command line prints nothing else."""
