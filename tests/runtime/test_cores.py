"""A rank's share of the cores, and the decoding threads that follow from it."""

import os

import pytest

from tigon.data.batching.loader import decoding_threads
from tigon.runtime import cores
from tigon.runtime.host_group import HostGroup


class LastRank(HostGroup):
    """The last rank of two nodes, whose ranks may run on these cores."""

    def __init__(self, affinities):
        self._affinities = 2 * [set(each) for each in affinities]
        self.rank, self.size, self.node = 2 * len(affinities) - 1, 2 * len(affinities), len(affinities)

    def gather(self, value):
        return self._affinities


@pytest.mark.parametrize(
    ("affinities", "files", "share", "threads"),
    [
        ([range(12)], {}, 12, 11),
        ([range(192)], {"cpu.max": "max 100000"}, 192, 16),
        ([range(24)] * 4, {}, 6, 5),
        ([range(6), range(6, 12)], {}, 6, 5),
        ([range(192)] * 2, {"cpu.max": "800000 100000"}, 4, 3),
        ([range(64)], {"cpu/cpu.cfs_quota_us": "250000", "cpu/cpu.cfs_period_us": "100000"}, 2, 1),
        ([range(8)], {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8, 7),
        ([range(2)] * 8, {}, 1, 1),
    ],
)
def test_ranks_share_the_usable_cores(monkeypatch, tmp_path, affinities, files, share, threads):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cores, "_CGROUP", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(affinities[-1]))
    group = LastRank(affinities)
    assert cores.cores_of_rank(group) == share
    assert (decoding_threads(0, group), decoding_threads(3, group)) == (threads, 3)
