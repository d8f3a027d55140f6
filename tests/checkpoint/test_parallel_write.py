"""Several ranks write one file. Threads stand in for the ranks, so that their writes can be observed."""

import os
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.runs import tensors_in
from tigon.checkpoint import parallel_write, writer
from tigon.checkpoint.writer import TensorEntry, write_files
from tigon.parallel.shards import Region
from tigon.runtime.host_group import DistributedHostGroup
from tigon.runtime.publishing import draft_in

RANKS = 3
local = threading.local()


class ThreadHostGroup(DistributedHostGroup):
    def __init__(self, rank, barrier, slots):
        self.rank, self.size, self.collectives, self._barrier, self._slots = rank, RANKS, 0, barrier, slots

    def gather(self, value):
        self._slots[self.rank] = value
        self._barrier.wait(60)
        values = list(self._slots)
        self._barrier.wait(60)
        self.collectives += 1
        return values


def write_on_ranks(folders, tensors, absent=None):
    """Each tensor is given with the dimension along which it is split."""
    barrier, slots = threading.Barrier(RANKS), [None] * RANKS

    def write(rank):
        local.host_group, entries = ThreadHostGroup(rank, barrier, slots), {}
        for name, (whole, dim) in tensors.items():
            box = Region.whole(whole.shape).split(dim, rank, RANKS)
            entries[name] = TensorEntry(
                whole.shape, whole.dtype, [box.of(whole)].copy, True, box, rank != absent
            )
        names = list(entries)
        files = {f"{n}.safetensors": {name: entries[name] for name in names[n::2]} for n in range(2)}
        write_files(folders[rank], files, host_group=local.host_group)

    with ThreadPoolExecutor(RANKS) as pool:
        list(pool.map(write, range(RANKS)))


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    return {
        "rows": (torch.randn(301, 517), 0),
        "columns": (torch.randn(700, 5, 16).bfloat16(), 1),
        "last": (torch.randn(9, 4, 7), 2),
        "long runs": (torch.randn(2, 800_001), 1),
        "too few": (torch.randn(2), 0),
    }


def test_no_two_ranks_write_one_page_between_two_collectives(tmp_path, monkeypatch, tensors):
    monkeypatch.setattr(writer, "BUFFER_BYTES", 100_000)
    monkeypatch.setattr(parallel_write, "_MERGE_BYTES", 10_000)
    writers, pwrite, calls = defaultdict(set), os.pwrite, []

    def watched(descriptor, data, offset):
        calls.append(offset)
        for page in range(offset // 2**16, (offset + len(data) - 1) // 2**16 + 1):
            writers[os.fstat(descriptor).st_ino, page, local.host_group.collectives].add(
                local.host_group.rank
            )
        return pwrite(descriptor, data, offset)

    monkeypatch.setattr(os, "pwrite", watched)
    write_on_ranks([tmp_path] * RANKS, tensors)
    torch.testing.assert_close(tensors_in(tmp_path), {n: t for n, (t, _) in tensors.items()}, rtol=0, atol=0)
    assert {len(ranks) for ranks in writers.values()} == {1}
    assert set().union(*writers.values()) == set(range(RANKS))
    assert len(calls) < 700  # Each rank has that many runs of "columns" alone.
    assert len(list(tmp_path.iterdir())) == 2


def test_a_save_fails_if_a_rank_has_written_in_an_earlier_draft(tmp_path, tensors):
    """An NFS client may resolve a name to the folder that once had it."""
    with draft_in(tmp_path) as earlier:
        write_on_ranks([earlier] * RANKS, tensors)
        earlier.rename(tmp_path / "checkpoint-1")
    with draft_in(tmp_path) as draft:
        assert draft != earlier
        with pytest.raises(ValueError, match=r"No such file.*fragments-2"):
            write_on_ranks([draft, draft, tmp_path / "checkpoint-1"], tensors)


def test_a_save_fails_if_no_rank_has_some_part(tmp_path, tensors):
    with pytest.raises(ValueError, match="no rank has written"):
        write_on_ranks([tmp_path] * RANKS, tensors, absent=1)
