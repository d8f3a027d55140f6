"""Threads that stand in for ranks, where a test needs only their host group."""

import threading
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

from tigon.runtime.host_group import DistributedHostGroup

_SECONDS = 60


class _ThreadHostGroup(DistributedHostGroup):
    """Only the rank's own thread may gather, and a send returns once it is received, as a large one does."""

    def __init__(self, rank, barrier, slots, links):
        self.rank, self.size, self.node = rank, len(slots), len(slots)
        self._barrier, self._slots, self._links, self._thread = barrier, slots, links, threading.get_ident()

    def gather(self, value):
        assert threading.get_ident() == self._thread
        self._slots[self.rank] = value
        self._barrier.wait(_SECONDS)
        values = list(self._slots)
        self._barrier.wait(_SECONDS)
        return values

    def send(self, data, rank):
        self._links[self.rank][rank].put((data, received := threading.Event()))
        assert received.wait(_SECONDS)

    def receive(self, buffers):
        for rank, buffer in buffers.items():
            data, received = self._links[rank][self.rank].get(timeout=_SECONDS)
            assert data.shape == buffer.shape
            buffer.copy_(data)
            received.set()


def on_thread_ranks(size, work):
    """Returns `work(host_group)` of every rank."""
    barrier, slots = threading.Barrier(size), [None] * size
    links = [[Queue() for _ in range(size)] for _ in range(size)]
    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(lambda rank: work(_ThreadHostGroup(rank, barrier, slots, links)), range(size)))
