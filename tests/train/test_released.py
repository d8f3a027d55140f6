"""Checkpoints of the first release, which have no fingerprints, still resume to their recorded losses."""

import json
from pathlib import Path

import pytest

from support.released import RELEASED, asking, change_copy, enter_copy, losses, merge
from tigon import TigonError

LOSSES = json.loads((RELEASED / "losses.json").read_text())
FULL = "finetuning_type=full resume_from_checkpoint=full-checkpoint"
LORA = "lora_target=all,experts resume_from_checkpoint=lora-checkpoint"
DPO = "stage=dpo dataset=pairs.jsonl adapter_name_or_path=lora-checkpoint"


@pytest.fixture(autouse=True)
def _released(tmp_path, monkeypatch):
    enter_copy(tmp_path / "released", monkeypatch)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("full", FULL),
        ("lora", LORA),
        ("cached", "finetuning_type=full tokenized_path=cache"),
        ("cached", f"{FULL} tokenized_path=cache"),
    ],
    ids=["full", "lora", "cache", "checkpoint and cache"],
)
def test_a_run_resumes_to_the_recorded_losses(name, overrides):
    assert losses("out", overrides) == pytest.approx(LOSSES[name], rel=1e-5)


def test_dpo_on_an_adapter_keeps_the_bare_model_as_its_reference_over_two_resumes():
    job = f"{DPO} save_steps=1 resume_from_checkpoint="
    assert losses("out", f"{job}dpo-checkpoint") == pytest.approx(LOSSES["dpo"], rel=1e-5)
    assert losses("again", f"{job}out/checkpoint-4") == pytest.approx(LOSSES["dpo"], rel=1e-5)


@pytest.mark.parametrize(
    "change", ["ref_model=lora-checkpoint", "ref_model=other", "model_name_or_path=other"]
)
def test_dpo_does_not_resume_with_another_reference(change):
    change_copy("base", "other", ".self_attn.")
    with pytest.raises(TigonError, match="the reference model was"):
        losses("out", f"{DPO} resume_from_checkpoint=dpo-checkpoint {change}")


def test_an_adapter_without_a_record_merges_and_generates(capsys):
    assert merge("base", "lora-checkpoint", "merged")
    replies = []
    for model in ("lora-checkpoint", "merged"):
        capsys.readouterr()
        asking(model).ask("Double 4", [], [])
        replies.append(capsys.readouterr().out.rpartition("1 completion")[0])
    assert replies[0] == replies[1] != ""


def test_changed_rows_are_refused_with_advice_on_how_to_continue():
    rows = Path("rows.jsonl")
    rows.write_text(rows.read_text().replace('"16"', '"17"'))
    with pytest.raises(TigonError, match=r"the data's tokens was .* adapter_name_or_path=lora-checkpoint"):
        losses("out", LORA)


def test_a_secret_in_a_checkpoint_is_neither_printed_nor_saved_again(capsys):
    path = Path("lora-checkpoint/training_state/state.json")
    state = json.loads(path.read_text())
    state["settings"] |= {
        "reward_kwargs": {"api_key": "SECRET-1"},
        "run_name": "https://me:SECRET-2@example.com",
        "hf_hub_token": "SECRET-3",
    }
    path.write_text(json.dumps(state))
    losses("out", f'{LORA} reward_kwargs={{"other_key":"SECRET-4"}}')
    output = capsys.readouterr().out
    assert "reward_kwargs was" in output and "SECRET" not in output
    assert not [file for file in Path("out").rglob("*") if file.is_file() and b"SECRET" in file.read_bytes()]
