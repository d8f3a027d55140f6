"""Ranks that divide tensors save them. Threads stand in for the ranks, so that their writes can be seen."""

import errno
import threading
from collections import defaultdict

import pytest
import torch

from support.runs import tensors_in
from support.thread_ranks import on_thread_ranks
from tigon.checkpoint import writer
from tigon.checkpoint.parallel_write import write_on_all_ranks
from tigon.checkpoint.stored_state import StoredTensors, shard_name
from tigon.checkpoint.writer import TensorEntry, entry_of, write_files
from tigon.errors import TigonError
from tigon.parallel.shards import Region
from tigon.runtime import storage

RANKS = 3


def entries_of(tensors, rank):
    """Each tensor is given with the dimension along which it is split."""
    entries = {}
    for name, (whole, dim) in tensors.items():
        box = Region.whole(whole.shape).split(dim, rank, RANKS)
        part = box.of(whole).to(torch.float64, copy=True)
        entries[name] = TensorEntry(
            whole.shape, whole.dtype, [part].copy, name != "frozen", box, bool(box.numel)
        )
    return entries


def write_on_ranks(folders, tensors, change=lambda rank, entries: None):
    def write(host_group):
        rank = host_group.rank
        entries = entries_of(tensors, rank) | {"undivided": entry_of(torch.arange(5.0))}
        change(rank, entries)
        names = list(entries)
        files = {f"{n}.safetensors": {name: entries[name] for name in names[n::4]} for n in range(4)}

        def update():
            for entry in entries.values():
                for part in entry.parts() if entry.trains else ():
                    part.fill_(-1)

        write_on_all_ranks(folders[rank], files, host_group, None, update)

    on_thread_ranks(RANKS, write)


@pytest.fixture
def tensors(monkeypatch):
    monkeypatch.setattr(writer, "BUFFER_BYTES", 8000)
    torch.manual_seed(0)
    return {
        "rows": (torch.randn(31, 517), 0),
        "columns": (torch.randn(71, 5, 17).bfloat16(), 1),
        "expert adapter": (torch.randn(900, 4, 7), 2),
        "long rows": (torch.randn(2, 8001), 1),
        "too few": (torch.randn(2), 0),
        "frozen": (torch.randn(41, 100), 0),
    }


def test_each_file_has_one_writer_and_few_writes(tmp_path, monkeypatch, tensors):
    writes, write_tensors = defaultdict(list), writer.write_tensors

    class Watched:
        def __init__(self, file):
            self.file, self.flush = file, file.flush

        def write(self, data):
            writes[self.file.name].append(threading.get_ident())
            return self.file.write(data)

    monkeypatch.setattr(writer, "write_tensors", lambda file, *rest: write_tensors(Watched(file), *rest))
    write_on_ranks([tmp_path] * RANKS, tensors)
    expected = {name: whole for name, (whole, _) in tensors.items()} | {"undivided": torch.arange(5.0)}
    torch.testing.assert_close(tensors_in(tmp_path), expected, rtol=0, atol=0)
    assert [len(set(threads)) for threads in writes.values()] == [1] * 4
    assert len({threads[0] for threads in writes.values()}) == RANKS
    assert sum(map(len, writes.values())) < 50  # The adapter alone has 10,800 runs of bytes.


def replacing(rank, name, **fields):
    def change(own, entries):
        if own == rank:
            entries[name] = TensorEntry(**vars(entries[name]) | fields)

    return change


def unreadable():
    raise OSError(errno.EIO, "The device has gone")


@pytest.mark.parametrize("rank", range(RANKS))
def test_a_failure_on_a_sender_or_a_writer_ends_the_save_on_all(tmp_path, tensors, rank):
    with pytest.raises(TigonError, match="The device has gone"):
        write_on_ranks([tmp_path] * RANKS, tensors, replacing(rank, "frozen", parts=unreadable))


def test_a_save_fails_if_a_part_is_not_finite_or_no_rank_has_it(tmp_path, tensors):
    with pytest.raises(OSError, match="the ranks hold 10340 of the 16027 values of rows"):
        write_on_ranks([tmp_path] * RANKS, tensors, replacing(1, "rows", is_primary=False))
    tensors["rows"][0][-1, -1] = torch.nan
    with pytest.raises(TigonError, match="rows is not finite"):
        write_on_ranks([tmp_path] * RANKS, tensors)


def test_a_save_fails_if_a_rank_has_written_in_another_folder(tmp_path, monkeypatch, tensors):
    monkeypatch.setattr(storage, "NAME_CACHE_SECONDS", 0)
    with pytest.raises(TigonError, match=r"does not see .*2\.safetensors"):
        write_on_ranks([tmp_path, tmp_path, tmp_path / "other"], tensors)


def test_any_region_is_read_back_from_the_shards_and_a_lost_file_is_noticed(tmp_path, tensors):
    for rank in range(RANKS):
        entries = entries_of(tensors, rank).items()
        own = {shard_name(name, entry.box): entry.own_part() for name, entry in entries if entry.is_primary}
        write_files(tmp_path, {f"training_state/{rank}.safetensors": own})
    stored = StoredTensors(tmp_path)
    for name, (whole, _) in tensors.items():
        frames = (whole.shape, (len(whole), whole[0].numel()))
        for region in (Region.whole(f).split(dim, 0, 2) for f in frames for dim in range(len(f))):
            assert torch.equal(stored.read(name, region), region.of(whole))
    (tmp_path / "training_state/1.safetensors").unlink()
    with pytest.raises(TigonError, match=r"damaged \(it has 10340 of the 16027 values of rows"):
        StoredTensors(tmp_path).read("rows")
