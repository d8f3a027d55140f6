import json
import random

import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet

from support.data.jobs import chat_row, write_rows
from tigon.data.batching import windows
from tigon.errors import TigonError


def numbered(numbers):
    return [chat_row(f"Q{number}", "A") for number in numbers]


def tokens(batch_items):
    return [entry.item[0].ids.tobytes() for unit in batch_items for entry in unit]


def sides(job):
    """The samples of a whole epoch, and those that are evaluated."""
    trained = [ids for window in job.data.training.windows(0, 0) for ids in tokens(window.batch_items)]
    return trained, tokens(job.data.evaluation.checked)


@pytest.mark.parametrize("seed", range(24))
def test_no_evaluation_row_is_trained_on(opened, tmp_path, monkeypatch, seed):
    draw = random.Random(seed)
    rows = [row | {"id": draw.randrange(2)} for row in numbered(draw.choices(range(40), k=60))]
    write_rows(tmp_path / "other.jsonl", numbered(range(30, 55)))
    entry = {"file_name": "rows.jsonl", "formatting": "openai", "num_samples": 100}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"drawn": entry}))
    settings = {"seed": seed, "dataset_dir": tmp_path, "dataset": "rows.jsonl,other.jsonl"}
    settings |= [{"val_size": 5}, {"eval_dataset": write_rows(tmp_path / "e.jsonl", numbered(range(5)))}][
        seed % 2
    ]
    settings |= [
        {},
        {"mix_strategy": "interleave_over"},
        {"dataset": "drawn"},
        {"streaming": True, "max_steps": 1, "buffer_size": 16},
        {"tokenized_path": tmp_path / "cache"},
        {},
    ][kind := seed // 2 % 6]
    if kind == 5:
        monkeypatch.setattr(windows, "IN_MEMORY_ROWS", 10)
        monkeypatch.setattr(windows, "CHECKED_ROWS", 10)
    trained, evaluated = sides(opened(*rows, **settings))
    assert len(evaluated) == 5 and len(trained) > 40
    assert not set(trained) & set(evaluated)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_rows_that_are_repeated_often_are_held_out_no_more_than_others(opened, tmp_path, kind):
    rows = numbered([*range(20)] * 50)
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    trained, evaluated = sides(opened(*rows, dataset=tmp_path / f"rows.{kind}", val_size=0.1))
    assert (len(trained), len(evaluated)) == (18 * 50, 2)


def test_rows_that_differ_only_in_their_image_are_not_copies(opened, tmp_path):
    Image.new("RGB", (64, 64)).save(tmp_path / "b.jpg")
    first, second = (chat_row("<image>", "A", images=[name]) for name in ("a.jpg", "b.jpg"))
    job = opened(first, second, eval_dataset=write_rows(tmp_path / "e.jsonl", [second]))
    assert [entry.origin.row for entry in job.entries] == [1]
    assert "1 left out as evaluation rows" in job.said


def test_evaluating_on_the_training_rows_must_be_asked_for(opened, tmp_path):
    settings = {"eval_dataset": tmp_path / "rows.jsonl"}
    with pytest.raises(TigonError, match=r"4 of the 4 training rows .* allow_eval_overlap: true"):
        opened(*numbered(range(4)), **settings)
    trained, evaluated = sides(opened(*numbered(range(4)), **settings, allow_eval_overlap=True))
    assert sorted(trained) == sorted(evaluated)
