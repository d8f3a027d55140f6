"""Runs a command so that every Python process under it activates Tigon as it starts."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tigon.errors import TigonError
from tigon.hosts.usage_check import RECEIPT_VARIABLE, warn_unpatched

_STARTUP = Path(__file__).parent / "startup"
_FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


def launch(command: Sequence[str]) -> int:
    """Runs the command, forwards signals to it, and returns its exit status as a shell would."""
    with tempfile.TemporaryDirectory(prefix="tigon-run-") as folder:
        receipt = Path(folder, "ran")
        # torchrun, deepspeed and srun all pass PYTHONPATH on to their ranks.
        path = os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH"))))
        try:
            child = subprocess.Popen(
                command,
                env={**os.environ, "PYTHONPATH": path, RECEIPT_VARIABLE: str(receipt)},
                close_fds=False,
            )
        except OSError as error:
            raise TigonError(f"Cannot start {command[0]}: {error.strerror}.") from None

        def forward(number: int, _: object) -> None:
            if number != signal.SIGINT or not _is_in_foreground():
                child.send_signal(number)

        for number in _FORWARDED_SIGNALS:
            signal.signal(number, forward)
        status = child.wait()
        if status == 0 and not receipt.exists():
            warn_unpatched("the job has ended, and no process of it on this machine used Tigon's kernels.")
    return status if status >= 0 else 128 - status


def _is_in_foreground() -> bool:
    """Returns whether the terminal sends Ctrl-C to the command itself.

    Forwarding it as well would cut the command's clean-up short.
    """
    try:
        with Path("/dev/tty").open("rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
