"""Ends every rank, with the name of the one at fault, when a rank fails, dies or stalls.

Each rank posts a sign of life in the job's store every second, and looks there for a verdict. The first and
the last rank judge the others, so one of them is left whichever dies.
"""

import json
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import FrameType
from typing import NamedTuple, NoReturn

import torch.distributed as dist
from torch._C._distributed_c10d import Store

from tigon.runtime import heartbeat

VERDICT = "verdict"
_PERIOD = 1.0
_SILENCE_AFTER_FAILURE = 4 * _PERIOD
_PLACES_OF_WAITING = (
    "/torch/distributed/",
    "/torch/cuda/",
    "/torch/autograd/",
    *(f"/tigon/parallel/{name}.py" for name in ("experts", "gradients")),
)


class Sign(NamedTuple):
    beats: int
    progress: int
    meetings: int
    waits: bool  # for other ranks, or for its GPU
    host: str
    place: str  # of its main thread


class Watchdog:
    """`store_host` names the process that holds the store. Unless it `speaks`, a launcher does."""

    def __init__(
        self, store: Store, rank: int, size: int, timeout: float, store_host: str, *, speaks: bool
    ) -> None:
        self.meetings: Callable[[], int] = lambda: 0
        self._store, self._rank, self._size, self._timeout = store, rank, size, timeout
        self._store_host, self._speaks = store_host, speaks
        self._over, self._ending = threading.Event(), threading.Lock()
        self._reached = self._moved = time.monotonic()
        self._signs: list[Sign | None] = [None] * size
        self._heard = [self._reached] * size
        self._threads = [
            threading.Thread(target=target, name="tigon-watch", daemon=True)
            for target in (self._keep_watch, self._guard_store)
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """A thread that returns from the store while Python exits would abort the process."""
        self._over.set()
        for thread in self._threads:
            thread.join(_SILENCE_AFTER_FAILURE)

    def fail(self, cause: str, *, may_be_another: bool = False) -> NoReturn:
        """A collective breaks on the ranks that are left, so they first look for one that has gone."""
        try:
            if may_be_another:
                before = self._read_signs()
                time.sleep(_SILENCE_AFTER_FAILURE)
                gone = [rank for rank, sign in enumerate(self._read_signs()) if sign == before[rank]]
                cause = f"{_names(gone, before)} has died" if gone else cause
            self._end(self._pronounce(cause))
        except dist.DistError:
            self._end(f"{self._store_host} has died" if may_be_another else cause)

    def _keep_watch(self) -> None:
        beats = 0
        try:
            while not self._over.is_set():
                beats += 1
                self._store.set(f"sign/{self._rank}", json.dumps(self._sign(beats)))
                if self._store.check([VERDICT]):
                    self._end(self._store.get(VERDICT).decode())
                if self._rank in (0, self._size - 1) and (cause := self._judge()):
                    self._end(self._pronounce(cause))
                self._reached = time.monotonic()
                self._over.wait(_PERIOD)
        except dist.DistError:
            self._end(f"{self._store_host} has died")

    def _guard_store(self) -> None:
        # Later than the judges, who know more.
        while not self._over.wait(_PERIOD):
            if time.monotonic() - self._reached > self._timeout + _SILENCE_AFTER_FAILURE:
                self._end(f"{self._store_host} has not answered {self._for_too_long}")

    @property
    def _for_too_long(self) -> str:
        return f"for {self._timeout:g} s, which is stall_timeout"

    def _sign(self, beats: int) -> Sign:
        frames = sys._current_frames()
        # With its own they would form a cycle, which keeps what the others hold after they have returned.
        del frames[threading.get_ident()]
        waits = any(part in f.f_code.co_filename for f in frames.values() for part in _PLACES_OF_WAITING)
        place = _place(frames.get(threading.main_thread().ident or 0))
        return Sign(beats, heartbeat.count, self.meetings(), waits, socket.gethostname(), place)

    def _read_signs(self) -> list[Sign | None]:
        keys = [f"sign/{rank}" for rank in range(self._size)]
        present = keys if self._store.check(keys) else [key for key in keys if self._store.check([key])]
        found = dict(zip(present, self._store.multi_get(present), strict=True))
        return [Sign(*json.loads(found[key])) if key in found else None for key in keys]

    def _judge(self) -> str | None:
        now, before, self._signs = time.monotonic(), self._signs, self._read_signs()
        if now - self._reached > _SILENCE_AFTER_FAILURE:  # This process was itself held up, perhaps with all.
            self._moved, self._heard = now, [now] * self._size
        for rank, (old, new) in enumerate(zip(before, self._signs, strict=True)):
            if new != old:
                self._heard[rank] = now
            if new and (not old or new.progress != old.progress):
                self._moved = now
        signs = [sign for sign in self._signs if sign]
        silent = [rank for rank, heard in enumerate(self._heard) if now - heard > self._timeout]
        if silent:
            what = "has given no sign of life" if self._signs[silent[0]] else "has not joined"
            return f"{_names(silent, self._signs)} {what} {self._for_too_long}"
        # A rank that fell silent a moment after the last progress gets that moment too.
        if now - self._moved <= self._timeout or now - min(self._heard) > _SILENCE_AFTER_FAILURE:
            return None
        fewest = min(sign.meetings for sign in signs)
        busy = [rank for rank, sign in enumerate(signs) if not sign.waits]
        behind = [rank for rank, sign in enumerate(signs) if sign.meetings == fewest]
        stalled = [rank for rank in behind if rank in busy] or busy or behind
        if len(stalled) == self._size and not busy:
            return f"All ranks have waited {self._for_too_long}, so a GPU or a link between them hangs"
        return f"{_names(stalled, signs)} has stalled in {signs[stalled[0]].place} {self._for_too_long}"

    def _pronounce(self, cause: str) -> str:
        """The first verdict stands."""
        return self._store.compare_set(VERDICT, "", cause).decode()

    def _end(self, verdict: str) -> NoReturn:
        self._ending.acquire()
        if self._over.is_set():  # The store has gone because the job is done.
            raise SystemExit
        with suppress(OSError):
            sys.stdout.flush()
            if self._speaks:
                os.write(2, f"error: {verdict}\n".encode(errors="replace"))
        if self._rank == 0:
            time.sleep(2 * _PERIOD)  # It may hold the store, where the others have yet to read the verdict.
        os._exit(1)  # The main thread may be stuck in a collective, which nothing interrupts.


def _names(ranks: Sequence[int], signs: Sequence[Sign | None]) -> str:
    first, sign = ranks[0], signs[ranks[0]]
    others = f", like rank {', '.join(map(str, ranks[1:9]))}," if ranks[1:] else ""
    return f"Rank {first}{f' on {sign.host}' if sign else ''}{others}"


def _place(frame: FrameType | None) -> str:
    """Tigon's innermost frame."""
    while frame and frame.f_back and not frame.f_globals.get("__name__", "").startswith("tigon."):
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" if frame else "its exit"
