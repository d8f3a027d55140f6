"""Turns SIGINT, SIGTERM and SIGHUP into a request to stop, with a checkpoint, after the current step."""

import os
import signal
import threading
from contextlib import suppress
from signal import Signals
from typing import Any, Self

from tigon.runtime.host_group import SINGLE_PROCESS, HostGroup
from tigon.runtime.terminal import in_notebook

_NOTICE = b"\nStopping after this step, with a checkpoint. Ctrl-C now stops at once, without one.\n"
_SHOW_CURSOR = b"\x1b[?25h"


class StopRequest:
    """A context manager that catches the first stop signal. A second Ctrl-C ends the process at once."""

    def __init__(self, host_group: HostGroup = SINGLE_PROCESS) -> None:
        self._host_group = host_group
        self._received: Signals | None = None
        self._agreed: Signals | None = None
        self._earlier_handlers: dict[Signals, Any] = {}

    @property
    def signal(self) -> Signals | None:
        """The signal to stop for, if any. With several ranks it changes only in `agree`."""
        return self._received if self._host_group.size == 1 else self._agreed

    def agree(self) -> None:
        """Shares any rank's signal with all ranks, so that they stop after the same step."""
        self._agreed = next(filter(None, self._host_group.gather(self._received)), None)

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # Only the main thread may set a handler.
            under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
            for number in (signal.SIGINT, signal.SIGTERM, *(() if under_nohup else (signal.SIGHUP,))):
                self._earlier_handlers[number] = signal.signal(number, self._receive)
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._earlier_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _receive(self, number: int, frame: object) -> None:
        if self._received:
            return
        self._received = Signals(number)
        # Unlike Python, the operating system can end a process that is stuck in a driver. A kill spoils no
        # file, but in a notebook it would lose the user's variables.
        signal.signal(signal.SIGINT, signal.default_int_handler if in_notebook() else signal.SIG_DFL)
        with suppress(OSError):  # The interrupted code may be inside print, which is not re-entrant.
            if self._host_group.is_rank0:
                os.write(2, _NOTICE + (_SHOW_CURSOR if os.isatty(2) else b""))
