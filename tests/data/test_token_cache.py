import json

import datasets
import pytest
import torch
from PIL import Image

from support.data.jobs import Opened, chat_row, write_rows
from tigon.errors import TigonError

SCALED = {
    "messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A", "loss_scale": 2}]
}
ROWS = {
    "sft": [
        SCALED,
        chat_row("<image><video>", "A", images=["a.jpg"], videos=[["a.jpg"] * 3]),
        chat_row("Q", "B"),
    ],
    "dpo": [chat_row("<image>", reply, images=["a.jpg"], rejected_response="Bee") for reply in "ABC"],
    "pt": [{"text": letter * 50} for letter in "xyz"],
}


def assert_same_samples(ours, expected):
    for first, second in zip(ours, expected, strict=True):
        for name, value in vars(first).items():
            assert (
                torch.equal(value, getattr(second, name))
                if torch.is_tensor(value)
                else value == getattr(second, name)
            )


@pytest.mark.parametrize("stage", ROWS)
def test_a_cache_gives_back_its_samples_without_the_dataset(opened, small_model, tmp_path, stage):
    settings = {
        "stage": stage,
        "val_size": 1,
        "template": "qwen3_vl_nothink",
        "cutoff_len": 20 if stage == "pt" else 200,
    }
    expected = opened(*ROWS[stage], **settings).samples
    assert "written to" in opened(*ROWS[stage], tokenized_path=tmp_path / "cache", **settings).said
    (tmp_path / "rows.jsonl").unlink()
    job = Opened(model_name_or_path=small_model, tokenized_path=tmp_path / "cache", **settings)
    assert_same_samples(job.samples, expected)
    assert job.data.evaluation.size and "read from" in job.said


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "has format 2"),
        ({"tokenizer": "0"}, "another tokenizer"),
        ({"stage": "pt"}, "another stage"),
    ],
)
def test_a_cache_for_something_else_is_refused(opened, tmp_path, change, message):
    opened(SCALED, tokenized_path=tmp_path / "cache")
    path = tmp_path / "cache/tigon.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(TigonError, match=message):
        opened(SCALED, tokenized_path=tmp_path / "cache")


def test_bad_data_leaves_no_cache_and_a_damaged_one_is_named(opened, tmp_path):
    with pytest.raises(TigonError, match="max_bad_share"):
        opened(SCALED, "bad", tokenized_path=tmp_path / "cache")
    assert not list(tmp_path.glob("*cache*"))
    opened(SCALED, tokenized_path=tmp_path / "cache")
    next(tmp_path.glob("cache/train/*.arrow")).write_bytes(b"cut")
    with pytest.raises(TigonError, match="no readable cache"):
        opened(SCALED, tokenized_path=tmp_path / "cache")


@pytest.mark.parametrize(
    "marks",
    [
        {"attention_mask": [1, 1, 1, 2, 2, 0, 0]},
        {"attention_mask": [1] * 7, "position_ids": [0, 1, 2, 0, 1, 0, 0]},
    ],
    ids=["neat", "plain"],
)
def test_llamafactorys_packed_rows_are_taken_apart(small_model, tmp_path, marks):
    row = {
        "input_ids": [15, 16, 17, 18, 19, 0, 0],
        "labels": [-100, 16, 17, -100, 19, -100, -100],
        "images": None,
    } | marks
    datasets.DatasetDict(train=datasets.Dataset.from_list([row])).save_to_disk(tmp_path / "cache")
    job = Opened(model_name_or_path=small_model, tokenized_path=tmp_path / "cache")
    assert [sample.labels.tolist() for sample in job.samples] == [[-100, 16, 17], [-100, 19]]
    assert job.data.training.size == 1


def test_ids_that_do_not_fit_a_changed_image_are_named(opened, qwen_files, tmp_path):
    settings = {"model_name_or_path": qwen_files, "tokenized_path": tmp_path / "cache"}
    row = chat_row("<image>", "A", images=["a.jpg"])
    opened(row, **settings)
    Image.new("RGB", (512, 512)).save(tmp_path / "a.jpg")
    with pytest.raises(TigonError, match="row 1: the cached ids do not fit its media"):
        opened(row, **settings)


def test_a_cache_keeps_the_options_of_media(opened, qwen_files, tmp_path):
    parts = [{"type": "image", "image": "a.jpg", "resized_height": 128, "resized_width": 64}]
    job = opened(chat_row(parts, "A"), model_name_or_path=qwen_files, tokenized_path=tmp_path / "cache")
    assert job.samples[0].image_grid_thw.tolist() == [[1, 8, 4]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"template": "qwen3_vl_nothink"}, 'template was null and is now "qwen3_vl_nothink"'),
        ({"default_system": "New"}, "default_system was null"),
        ({"cutoff_len": 8}, "cutoff_len was 2048 and is now 8"),
        ({"image_max_pixels": 4096}, "image_max_pixels was"),
        ({"val_size": 1}, "val_size was"),
        ({"max_samples": 1}, "max_samples was"),
    ],
)
def test_a_cache_made_under_other_settings_is_refused(opened, small_model, tmp_path, change, message):
    cache = tmp_path / "cache"
    opened(*ROWS["sft"], tokenized_path=cache)
    with pytest.raises(TigonError, match=message):
        opened(*ROWS["sft"], tokenized_path=cache, **change)
    with pytest.raises(TigonError, match=message):
        Opened(model_name_or_path=small_model, tokenized_path=cache, **change)


def test_a_cache_made_from_other_rows_is_refused(opened, tmp_path):
    cache = tmp_path / "cache"
    opened(chat_row("Q", "A"), tokenized_path=cache)
    with pytest.raises(TigonError, match="the files of dataset have changed"):
        opened(chat_row("Q", "B"), tokenized_path=cache)
    with pytest.raises(TigonError, match=r"dataset was .*rows\.jsonl.* and is now .*gone\.jsonl"):
        opened(tokenized_path=cache, dataset="gone.jsonl")
    renamed = write_rows(tmp_path / "renamed.jsonl", [chat_row("Q", "A")])
    assert "read from" in opened(tokenized_path=cache, dataset=renamed, learning_rate=1, seed=7).said


def test_a_cache_without_a_record_is_held_against_the_rows(opened, tmp_path):
    cache = tmp_path / "cache"
    opened(chat_row("Q", "A"), tokenized_path=cache)
    description = json.loads((cache / "tigon.json").read_text())
    del description["made_from"]
    (cache / "tigon.json").write_text(json.dumps(description))
    assert "read from" in opened(chat_row("Q", "A"), tokenized_path=cache).said
    with pytest.raises(TigonError, match="its first rows are not those that dataset gives"):
        opened(chat_row("Q", "B"), tokenized_path=cache)


def test_a_cache_named_alone_brings_its_settings(opened, small_model, tmp_path):
    made = opened(chat_row("Q", "A"), tokenized_path=tmp_path / "cache", default_system="Pirate")
    job = Opened(model_name_or_path=small_model, tokenized_path=tmp_path / "cache")
    assert_same_samples(job.samples, made.samples)
    assert job.config.default_system == "Pirate"


def test_a_cache_follows_a_link_and_is_never_a_file(opened, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    opened(SCALED, tokenized_path=tmp_path / "link")
    assert (tmp_path / "real/tigon.json").is_file()
    with pytest.raises(TigonError, match=r"a\.jpg is a file"):
        opened("bad", tokenized_path=tmp_path / "a.jpg")


@pytest.mark.parametrize("label", [16, -100])
def test_masks_in_a_cache_are_named_under_pt(opened, tmp_path, label):
    row = {"input_ids": [15, 16, 17], "labels": [-100, label, 17]}
    datasets.Dataset.from_list([row]).save_to_disk(tmp_path / "cache")
    assert ("stay masked" in opened(tokenized_path=tmp_path / "cache", stage="pt").said) == (label < 0)
