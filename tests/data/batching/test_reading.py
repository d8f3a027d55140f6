"""Ranks divide the tokenising, and still train on the steps of one process."""

import base64
from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import islice

import pytest

from support.data.jobs import chat_row, write_rows
from support.thread_ranks import on_thread_ranks
from tigon.data.batching import windows
from tigon.data.batching.order import StepOrder
from tigon.data.datasets import open_data
from tigon.data.examples import RowEncoder
from tigon.data.readers.sources import find_sources
from tigon.errors import TigonError
from tigon.parallel.sampler import BalancedSampler

RANKS = 3
ROWS = [chat_row("Q", "x" * (1 + number % 17)) for number in range(52)]
KINDS = {"small": {}, "large": {}, "streamed": {"streaming": True, "max_steps": 9, "buffer_size": 16}}


@pytest.fixture(params=KINDS)
def kind(request, monkeypatch):
    monkeypatch.setattr(windows, "CHECKED_ROWS", 12)
    if request.param == "large":
        monkeypatch.setattr(windows, "IN_MEMORY_ROWS", 20)
        monkeypatch.setattr(windows, "WINDOW_ROWS", 16)
    return KINDS[request.param]


def load(job, host_group, count, after=None, dataset=None):
    """Returns a rank's encoder, its data's statistics, and its part of each step."""
    encoder, config = replace(job.encoder), job.config
    sources = find_sources(dataset or config.dataset, config.dataset_dir, config.media_dir)
    data = open_data(config, sources, encoder, host_group, packs=bool(config.packing)).training
    sampler = BalancedSampler(job.loader, host_group, host_group.rank, RANKS, lambda item: item[0].tokens)
    with closing(sampler.load(islice(StepOrder(data, 2, RANKS).steps(after), count))) as steps:
        return encoder, (data.size, data.stats.lines()), list(steps)


def described(parts):
    """Describes a step by its position, its bad rows, and the samples of all the given parts of it."""
    items = [item for step, _ in parts for batch in step.micro_batches for item in batch]
    rows = sorted([(entry.origin.row, entry.item[0].ids.tobytes()) for entry in item] for item in items)
    lengths = sorted(length for _, batches in parts for batch in batches for length in batch.sample_lengths)
    return {str((step.position, step.epoch, step.faults)) for step, _ in parts}, rows, lengths


@pytest.mark.parametrize("packing", [False, True])
def test_ranks_load_and_resume_the_steps_of_one_process(opened, tmp_path, kind, packing):
    stored = "data:image/jpeg;base64," + base64.b64encode((tmp_path / "a.jpg").read_bytes()).decode()
    media = [chat_row("<image>", "A", images=[image]) for image in ("a.jpg", stored, "absent.jpg")]
    job = opened(*ROWS, *media, packing=packing, cutoff_len=100, max_bad_share=0.2, **kind)
    alone = list(job.loader.load(islice(StepOrder(job.data.training, 2, RANKS).steps(), 14)))
    for done in (0, 2):
        after = alone[done - 1][0].position if done else None
        ranks = on_thread_ranks(RANKS, lambda group: load(job, group, 14 - done, after))  # noqa: B023
        assert all(
            stats == (job.data.training.size, job.data.training.stats.lines()) for _, stats, _ in ranks
        )
        steps = zip(*(steps for *_, steps in ranks), strict=True)
        assert list(map(described, steps)) == [described([step]) for step in alone[done:]]


def test_each_rank_tokenises_only_its_share(opened, kind, monkeypatch):
    job, counts, encode = opened(*ROWS, **kind), Counter(), RowEncoder.encode

    def counted(encoder, *arguments):
        counts[id(encoder)] += 1
        return encode(encoder, *arguments)

    monkeypatch.setattr(RowEncoder, "encode", counted)
    alone = open_data(
        job.config, find_sources(job.config.dataset, job.config.dataset_dir, None), job.encoder, packs=False
    )
    list(islice(StepOrder(alone.training, 2, RANKS).steps(), 9))
    shares = [counts[id(rank[0])] for rank in on_thread_ranks(RANKS, lambda group: load(job, group, 9))]
    assert sum(shares) == counts[id(job.encoder)] and max(shares) < 0.4 * sum(shares)


def test_a_node_with_its_own_copy_reads_that_and_one_with_other_rows_is_refused(opened, tmp_path, kind):
    job = opened(*ROWS, **kind)

    def with_last_rank_on(rows):
        copy = [str(write_rows(tmp_path / "copy.jsonl", rows))]
        return on_thread_ranks(RANKS, lambda group: load(job, group, 9, dataset=group.rank == 2 and copy))

    files = [
        {item[0].origin.file.name for step, _ in steps for batch in step.micro_batches for item in batch}
        for *_, steps in with_last_rank_on(ROWS)
    ]
    assert files == [{"rows.jsonl"}, {"rows.jsonl"}, {"copy.jsonl"}]
    with pytest.raises(TigonError, match="Rank 2 has read other rows"):
        with_last_rank_on(ROWS[:-5])
