"""A run refuses, or reports, anything that would make it train on other data than was asked for."""

import json
import math
import shutil

import pytest
from PIL import Image

from support.data.jobs import chat_row, write_rows
from tigon.data.batching import windows
from tigon.demo.model import save_untrained_model
from tigon.errors import TigonError

CHATS = [chat_row("Q", "A")] * 4
PAIRS = [chat_row("Q", "A", rejected_response="B")]


@pytest.fixture
def run(tigon_train, tmp_path):
    save_untrained_model(tmp_path / "model", ["Say a number"], seed=0)
    Image.effect_noise((64, 64), 50).save(tmp_path / "good.png")
    data = (tmp_path / "good.png").read_bytes()
    (tmp_path / "bad.png").write_bytes(data[:41] + b"\xff" * 359 + data[400:])  # The header stays valid.

    def run_on(rows=CHATS, **settings):
        job = {"model_name_or_path": tmp_path / "model", "max_steps": 2, "per_device_train_batch_size": 1}
        return tigon_train(**job | settings, dataset=write_rows(tmp_path / "rows.jsonl", rows))

    return run_on


def test_a_run_says_when_its_estimate_of_an_epoch_was_off(run, monkeypatch, capsys):
    monkeypatch.setattr(windows, "IN_MEMORY_ROWS", 2)
    monkeypatch.setattr(windows, "CHECKED_ROWS", 4)
    monkeypatch.setattr(windows.WindowedEpochs, "_estimate", lambda *_: 4)
    run(CHATS * 2, max_steps=-1, num_train_epochs=1)
    output = " ".join(capsys.readouterr().out.split())
    assert "ended at epoch 0.500, not 1" in output and "About 8 max_steps" in output


@pytest.mark.parametrize("key", ["buffer_size", "max_samples"])
def test_a_streamed_dataset_resumes_only_with_the_same_shuffle_windows(run, key):
    run(streaming=True, **{key: 4})
    with pytest.raises(TigonError, match=f"{key} was 4 and is now 5"):
        run(streaming=True, max_steps=3, resume_from_checkpoint=True, **{key: 5})


def test_dpo_resumes_only_with_the_same_reference(run, tmp_path):
    job = {"stage": "dpo", "max_steps": 3, "resume_from_checkpoint": True}
    run(PAIRS, stage="dpo")
    trained = shutil.copytree(tmp_path / "out/checkpoint-2", tmp_path / "trained")
    for key in ("model_name_or_path", "ref_model"):
        with pytest.raises(TigonError, match=r"the reference model.* was"):
            run(PAIRS, **job, **{key: trained})
    assert len(run(PAIRS, **job, ref_model=tmp_path / "model")) == 3


def test_the_reference_grows_with_the_vocabulary(run, tmp_path):
    tokens = ",".join(f"<t{number}>" for number in range(70))
    log = run(PAIRS, stage="dpo", add_tokens=tokens, ref_model=tmp_path / "model")
    assert log[0]["loss"] == pytest.approx(math.log(2))


def test_media_never_goes_through_a_random_frozen_tower(run):
    with pytest.raises(TigonError, match="Set freeze_vision_tower and freeze_multi_modal_projector to false"):
        run([chat_row("<image>", "A", images=["good.png"])], train_from_scratch=True)


def test_steps_and_evaluations_without_a_row_have_no_loss(run, tmp_path):
    rows = [chat_row("<image>", "A", images=[name]) for name in ("good.png", "bad.png")]
    log = run(
        rows,
        disable_shuffling=True,
        allow_eval_overlap=True,
        eval_dataset=write_rows(tmp_path / "e.jsonl", rows[1:]),
    )
    results = json.loads((tmp_path / "out/all_results.json").read_text())
    assert [entry["loss"] for entry in log] == [results["train_loss"], None]
    assert results["eval_loss"] is None


def test_frozen_rows_of_added_tokens_are_refused_or_reported(run, tmp_path, capsys):
    with pytest.raises(TigonError, match="Set freeze_extra_modules"):
        run(finetuning_type="freeze", add_tokens="<a>")
    run(finetuning_type="lora", add_tokens="<a>", additional_target="norm")
    assert "the added tokens' rows" in capsys.readouterr().out
    adapter = (tmp_path / "out").rename(tmp_path / "adapter")
    with pytest.raises(TigonError, match=r"are frozen\. Merge"):
        run(finetuning_type="lora", add_tokens="<a>,<b>", adapter_name_or_path=adapter)
    assert len(run(finetuning_type="lora", add_tokens="<a>", adapter_name_or_path=adapter)) == 2


def test_a_cache_may_lie_in_the_output_folder_and_decides_the_splits(run, tmp_path):
    cache = tmp_path / "out/data/cache"
    assert len(run(tokenized_path=cache)) == 2
    with pytest.raises(TigonError, match=r"has none\. Make a new one"):
        run(tokenized_path=cache, do_eval=True, overwrite_output_dir=True)


def test_an_evaluation_dataset_alone_is_evaluated_at_the_end(run, tmp_path):
    run(eval_dataset=write_rows(tmp_path / "e.jsonl", [chat_row("Q", "B")]))
    assert json.loads((tmp_path / "out/eval_results.json").read_text())["eval_loss"] > 0


@pytest.mark.parametrize("streaming", [False, True])
def test_a_run_resumes_only_on_the_same_rows_however_many_they_are(run, monkeypatch, streaming):
    monkeypatch.setattr(windows, "IN_MEMORY_ROWS", 2)
    monkeypatch.setattr(windows, "CHECKED_ROWS", 1)
    run(streaming=streaming)
    again = {"streaming": streaming, "max_steps": 3, "resume_from_checkpoint": True}
    with pytest.raises(TigonError, match=r"cannot be resumed, because .*the data's fingerprint"):
        run([CHATS[0], chat_row("Q", "B"), *CHATS[2:]], **again)
    assert len(run(**again)) == 3


def test_a_run_says_which_images_are_shrunk_and_by_how_much(run, tmp_path, capsys):
    # The model's processor limits an image to 64 x 64, and 70 is only rounded to that.
    for side in (70, 128, 256, 640):
        Image.new("RGB", (side, side)).save(tmp_path / f"{side}.png")
    rows = [chat_row("<image>Q", "A", images=[f"{side}.png"]) for side in (70, 128, 256, 640)]
    run(rows, max_steps=1, tokenized_path=tmp_path / "cache")
    said = (
        "3 of 4 images are shrunk, to a median of 25% of their width, and at most from 640 x 640 to 64 x 64"
    )
    assert capsys.readouterr().out.count(said) == 2  # The cache is written, and then read.
