"""Order, mixing, packing and positions, for small, large and streamed data."""

import random
import threading
from contextlib import closing
from dataclasses import replace
from itertools import islice

import datasets
import pytest
import torch

from support.data.jobs import Opened, chat_row, write_rows
from tigon.data.batching import windows
from tigon.data.batching.feed import DataFeed
from tigon.data.batching.loader import STEPS_AHEAD, PrefetchLoader
from tigon.data.batching.order import StepOrder
from tigon.errors import TigonError
from tigon.models.batch import pack_samples
from tigon.ops.library import kernels

ROWS = [chat_row("Q", "x" * (1 + number % 17)) for number in range(53)]
KINDS = {"small": {}, "large": {}, "streamed": {"streaming": True, "max_steps": 9, "buffer_size": 16}}


@pytest.fixture(params=KINDS)
def kind(request, monkeypatch):
    if request.param == "large":
        for name, value in {"IN_MEMORY_ROWS": 20, "CHECKED_ROWS": 10, "WINDOW_ROWS": 16}.items():
            monkeypatch.setattr(windows, name, value)
    return KINDS[request.param]


def rows_in(step):
    return [
        [entry.origin.row for unit in batch_items for entry in unit] for batch_items in step.micro_batches
    ]


def first_epoch(job, size=4, accumulation=2):
    rows = []
    for step in StepOrder(job.data.training, size, accumulation).steps():
        rows += [entry.origin for batch_items in step.micro_batches for unit in batch_items for entry in unit]
        if step.epoch >= 1:
            break
    return rows


def test_an_epoch_ends_with_a_short_step_and_drops_nothing(opened):
    steps = list(islice(StepOrder(opened(*ROWS[:5], disable_shuffling=True).data.training, 2, 2).steps(), 3))
    assert list(map(rows_in, steps)) == [[[1, 2], [3, 4]], [[5]], [[1, 2], [3, 4]]]
    assert [(step.number, step.epoch) for step in steps] == [(1, 2 / 3), (2, 1), (3, 1 + 2 / 3)]


@pytest.mark.parametrize("packing", [False, True])
def test_each_epoch_has_every_row_once_and_any_position_goes_on_exactly(opened, kind, packing):
    job = opened(*ROWS, packing=packing, cutoff_len=100, **kind)
    assert sorted(origin.row for origin in first_epoch(job)) == list(range(1, 54))
    steps = list(islice(StepOrder(job.data.training, 3, 2).steps(), 22))
    assert steps[-1].epoch >= 2 and [step.epoch for step in steps] == sorted(step.epoch for step in steps)
    again = StepOrder(opened(*ROWS, packing=packing, cutoff_len=100, **kind).data.training, 3, 2)
    for done, step in enumerate(steps[:-3], 1):
        resumed = list(islice(again.steps(step.position), 3))
        assert [(s.number, s.epoch, rows_in(s)) for s in resumed] == [
            (s.number, s.epoch, rows_in(s)) for s in steps[done : done + 3]
        ]
    assert first_epoch(opened(*ROWS, packing=packing, cutoff_len=100, data_seed=1, **kind)) != first_epoch(
        job
    )


def test_rows_that_turn_out_bad_are_named_once_and_counted(opened, kind, tmp_path):
    job = opened(*ROWS, chat_row("<image>", "A", images=["a.jpg"]), **kind)
    (tmp_path / "a.jpg").write_bytes(b"changed since the check")
    said = []
    feed = DataFeed(StepOrder(job.data.training, 9, 1), job.loader, {}, 0.05, said.append)
    assert sum(len(batch.sample_lengths) for _, batches in feed.steps(12) for batch in batches) == 2 * 53
    assert feed.skipped == len(said) == 1 and "rows.jsonl, row 54" in said[0]


def test_a_run_stops_when_its_media_has_gone(opened, tmp_path):
    job = opened(*[chat_row("<image>", "A", images=["a.jpg"])] * 30)
    (tmp_path / "a.jpg").unlink()
    with pytest.raises(TigonError, match="above max_bad_share"):
        list(DataFeed(StepOrder(job.data.training, 10, 1), job.loader, {}, 0.05, print).steps(3))


def streamed_feed(opened, monkeypatch, rows, max_bad_share):
    monkeypatch.setattr(windows, "CHECKED_ROWS", 10)
    job = opened(*rows, streaming=True, max_steps=1, buffer_size=500, disable_shuffling=True)
    return DataFeed(StepOrder(job.data.training, 50, 1), job.loader, {}, max_bad_share, lambda _: None)


def test_bad_rows_after_an_epochs_last_good_one_are_counted(opened, monkeypatch):
    feed = streamed_feed(opened, monkeypatch, ROWS + [{}] * 600, 1)
    assert [(len(step.faults), step.rows) for step, _ in feed.steps(2)] == [(447, 500), (153, 153)]
    assert feed.skipped == 600


def test_a_windows_bad_rows_stop_a_run_by_their_share_of_it(opened, monkeypatch):
    rows = ROWS[:10] + [{}] * 24 + [ROWS[0]] * 466
    assert len(list(streamed_feed(opened, monkeypatch, rows, 0.05).steps(3))) == 3
    with pytest.raises(TigonError, match="24 of the 500 rows"):
        list(streamed_feed(opened, monkeypatch, rows, 0.04).steps(3))


@pytest.mark.parametrize("packing", [False, True])
def test_a_few_long_documents_count_in_the_length_of_an_epoch(opened, monkeypatch, packing):
    for name, value in {"IN_MEMORY_ROWS": 20, "CHECKED_ROWS": 400}.items():
        monkeypatch.setattr(windows, name, value)
    rows = [{"text": "xx"}] * 3000 + [{"text": "y " * 20_000}] * 2
    epochs = opened(*rows, stage="pt", cutoff_len=32, packing=packing).data.training
    assert epochs.size == pytest.approx(
        sum(len(window.batch_items) for window in epochs.windows(0, 0)), rel=0.05
    )
    assert opened(*ROWS * 9).data.training.size == 9 * 53


def test_the_loader_runs_a_bounded_distance_ahead_and_stops_with_its_reader(opened):
    job, planned = opened(*ROWS), []
    steps = (planned.append(step) or step for step in StepOrder(job.data.training, 2, 1).steps())
    with closing(job.loader.load(steps)) as loaded:
        assert next(loaded)[0].number == 1
    assert len(planned) <= 3
    assert not [t for t in threading.enumerate() if t.name.startswith(("tigon-p", "tigon-decode"))]


def test_the_coming_steps_share_the_decoding_threads(opened, monkeypatch):
    job, together = opened(*ROWS), threading.Barrier(STEPS_AHEAD, timeout=30)
    samples = PrefetchLoader.samples

    def decode(loader, entry):
        together.wait()  # A step has one row, so this passes only if both steps are being decoded.
        return samples(loader, entry)

    monkeypatch.setattr(PrefetchLoader, "samples", decode)
    steps = islice(StepOrder(job.data.training, 1, 1).steps(), STEPS_AHEAD)
    loaded = replace(job.loader, decoders=STEPS_AHEAD).load(steps)
    assert [step.number for step, _ in loaded] == [1, 2]


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(("strategy", "stop"), [("interleave_under", "first"), ("interleave_over", "all")])
def test_mixing_draws_as_the_datasets_library_does(small_model, tmp_path, strategy, stop, streaming):
    names = [write_rows(tmp_path / f"{count}.jsonl", ROWS[:count]) for count in (30, 7)]
    settings = {
        "mix_strategy": strategy,
        "interleave_probs": "0.7, 0.3",
        "streaming": streaming,
        "max_steps": 1,
    }
    job = Opened(model_name_or_path=small_model, dataset=",".join(map(str, names)), **settings)
    tables = [
        datasets.Dataset.from_dict({"id": [f"{n}.jsonl {row + 1}" for row in range(n)]}) for n in (30, 7)
    ]
    expected = list(
        datasets.interleave_datasets(tables, [0.7, 0.3], seed=42, stopping_strategy=f"{stop}_exhausted")["id"]
    )
    ours = [f"{entry.origin.file.name} {entry.origin.row}" for entry in job.entries]
    # A stream learns that a dataset is exhausted only at its next turn.
    assert (ours[: len(expected)] if streaming else ours) == expected


@pytest.mark.parametrize("sizes", [(3, 3), (2, 5), (5, 2)])
@pytest.mark.parametrize(("strategy", "stop"), [("interleave_under", "first"), ("interleave_over", "all")])
def test_mixing_in_turn_ends_with_a_whole_round(opened, tmp_path, sizes, strategy, stop):
    names = [str(write_rows(tmp_path / f"{n}.jsonl", ROWS[:size])) for n, size in enumerate(sizes)]
    tables = [datasets.Dataset.from_dict({"row": range(1, size + 1)}) for size in sizes]
    expected = datasets.interleave_datasets(tables, stopping_strategy=f"{stop}_exhausted")["row"]
    job = opened(dataset=names, mix_strategy=strategy)
    assert [entry.origin.row for entry in job.entries] == list(expected)


def test_a_stream_that_is_all_held_out_is_refused(opened):
    with pytest.raises(TigonError, match="val_size: 60 leaves none"):
        opened(*ROWS, streaming=True, max_steps=1, val_size=60)


@pytest.mark.parametrize("size", [0.2, 5])
def test_held_out_rows_are_those_of_the_datasets_library(opened, size):
    data = opened(*(chat_row(f"Q{number}", "A") for number in range(53)), val_size=size).data
    expected = datasets.Dataset.from_dict({"row": range(1, 54)}).train_test_split(size, seed=42)
    for epochs, split in ((data.training, "train"), (data.evaluation, "test")):
        assert [unit[0].origin.row for unit in epochs.checked] == list(expected[split]["row"])


@pytest.mark.parametrize("seed", range(5))
def test_bins_hold_every_length_once_and_never_overflow(seed):
    draw = random.Random(seed)
    for _ in range(40):
        capacity = draw.choice([1, 7, 300, 2048, 9000])
        lengths = [
            draw.randint(1, draw.choice([capacity, capacity // 5 + 1])) for _ in range(draw.randint(1, 200))
        ]
        bins = kernels.fill_bins(torch.tensor(lengths), capacity).long()
        sums = torch.zeros(bins.max() + 1, dtype=torch.int64).index_add(0, bins, torch.tensor(lengths))
        assert 0 < sums.min() <= sums.max() <= capacity
        assert len(sums) == 1 or sums.sort().values[:2].sum() > capacity  # No two would fit in one.


@pytest.mark.parametrize("seed", range(3))
def test_packed_samples_have_the_positions_and_labels_that_they_have_alone(opened, seed):
    draw = random.Random(seed)
    rows = [
        chat_row("<image>" * (n := draw.randint(0, 2)) + "Q", "x" * draw.randint(1, 30), images=["a.jpg"] * n)
        for _ in range(12)
    ]
    job = opened(*rows, packing=True, cutoff_len=150)
    for unit in job.data.training.checked:
        samples = [sample for entry in unit for sample in job.loader.samples(entry)]
        together = pack_samples(samples, job.loader.model_config)
        alone = [pack_samples([sample], job.loader.model_config) for sample in samples]
        assert together.tokens <= 150 and together.sample_lengths == tuple(batch.tokens for batch in alone)
        assert torch.equal(
            together.positions.expand(3, -1), torch.cat([b.positions.expand(3, -1) for b in alone], 1)
        )
        assert torch.equal(together.targets.tokens, torch.cat([batch.targets.tokens for batch in alone]))
    assert len(job.data.training.checked) < len(rows)


@pytest.mark.parametrize(
    ("name", "stage"),
    [("alpaca_en_demo", "sft"), ("glaive_toolcall_en_demo", "sft"), ("c4_demo", "pt"), ("wiki_demo", "pt")],
)
def test_the_demo_sets_fill_their_rows(shared, qwen_files, name, stage):
    job = Opened(
        model_name_or_path=qwen_files,
        dataset=name,
        dataset_dir=shared / "data/llamafactory/data",
        stage=stage,
        packing=True,
    )
    fill = sum(entry.tokens for entry in job.entries) / (2048 * len(job.data.training.checked))
    print(name, fill)
    assert fill >= 0.98
