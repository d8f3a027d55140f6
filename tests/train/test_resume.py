"""A stopped run resumes exactly as if it had never stopped, or says why it cannot."""

import json
import shutil
import signal

import pytest
import torch
from peft import PeftModel
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForImageTextToText, TrainerState

from support.devices import ONE_GPU_PATH
from support.runs import LORA, assert_same_tensors, saved_steps, tensors_in, trainer_state
from tigon.engine import optimizer as optimizer_module
from tigon.errors import TigonError
from tigon.optim.cpu_offload import OffloadedAdamW


def edit_state(checkpoint, change):
    path = checkpoint / "training_state/state.json"
    state = json.loads(path.read_text())
    change(state)
    path.write_text(json.dumps(state))


@ONE_GPU_PATH
@pytest.mark.parametrize(
    "settings",
    [LORA, LORA | {"bf16": True, "additional_target": "lm_head"}, {"pure_bf16": True}],
    ids=["lora", "lora_bf16", "full_pure_bf16"],
)
def test_stops_at_and_after_an_epochs_end_change_neither_order_nor_weights(runs, device, settings):
    unbroken = runs.train("unbroken", **settings)
    runs.stop(5, **settings)
    runs.stop(2, number=signal.SIGINT, **settings)
    out = runs.train(**settings)
    assert saved_steps(out) == [5, 7, 15]
    assert runs.batches[15:] == runs.batches[:15]
    assert runs.batches[:5] != runs.batches[5:10]
    assert_same_tensors(out, unbroken)
    assert_same_tensors(out / "checkpoint-15/training_state", unbroken / "checkpoint-15/training_state")
    assert trainer_state(out) == trainer_state(unbroken)
    lines = (out / "trainer_log.jsonl").read_text().splitlines()
    assert [json.loads(line)["current_steps"] for line in lines] == [2, 4, 6, 8, 10, 12, 14, 15]


@ONE_GPU_PATH
@pytest.mark.parametrize(("stored", "bf16"), [(torch.bfloat16, False), (torch.float16, True)])
def test_weights_come_back_exactly_from_a_source_that_is_narrower(runs, tmp_path, device, stored, bf16):
    model = shutil.copytree(runs.inputs / "model", tmp_path / "narrow")
    save_file({name: t.to(stored) for name, t in tensors_in(model).items()}, model / "model.safetensors")
    settings = {"model_name_or_path": model, "max_steps": 4, "bf16": bf16}
    unbroken = runs.train("unbroken", **settings)
    runs.stop(2, **settings)
    out = runs.train(**settings)
    assert_same_tensors(out / "checkpoint-4/training_state", unbroken / "checkpoint-4/training_state")
    assert {t.dtype for t in tensors_in(out / "checkpoint-2").values()} == {stored}


@ONE_GPU_PATH
@pytest.mark.parametrize(("expert_width", "tied"), [(24, True), (32, False), (64, False)])
def test_a_checkpoint_keeps_the_released_layout_of_experts_and_resumes(runs, device, expert_width, tied):
    """At a width of 32 or 64 one expert weight is square, so its shape hides that it is transposed."""
    source = shutil.copytree(runs.inputs / "model", runs.folder / "release")
    config = AutoConfig.from_pretrained(source, tie_word_embeddings=tied)
    config.text_config.moe_intermediate_size = expert_width
    model = AutoModelForImageTextToText.from_config(config)
    model.save_pretrained(source)
    expert_weights = {
        name: t.mT.contiguous() for name, t in model.state_dict().items() if ".experts." in name
    }
    save_file(tensors_in(source) | expert_weights, source / "model.safetensors")
    assert ("lm_head.weight" in tensors_in(source)) != tied

    settings = {"model_name_or_path": source, "max_steps": 4, "warmup_steps": 1}
    runs.stop(1, **settings)
    assert_same_tensors(runs.stop(1, **settings) / "checkpoint-1", source)  # Its learning rate was 0.
    assert_same_tensors(runs.train(**settings), runs.train("unbroken", **settings))


@ONE_GPU_PATH
def test_either_optimizer_resumes_from_the_others_checkpoint(runs, monkeypatch, device):
    settings = {"max_steps": 6, "bf16": True}
    unbroken = runs.train("unbroken", **settings)
    runs.stop(2, **settings)
    on_host = []

    def host_optimizer(*arguments, **options):
        on_host.append(OffloadedAdamW(*arguments, blocks=[], page=1024, **options))
        on_host[-1].wait_for_update = lambda block=None: OffloadedAdamW.wait_for_update(on_host[-1])
        return on_host[-1]

    with monkeypatch.context() as patch:
        patch.setattr(optimizer_module, "AdamW", host_optimizer)
        runs.stop(2, **settings)
    out = runs.train(**settings)
    assert len(on_host) == 1
    assert_same_tensors(out / "checkpoint-6/training_state", unbroken / "checkpoint-6/training_state")
    assert_same_tensors(out, unbroken)


def test_transformers_and_peft_load_a_checkpoint_and_nothing_in_it_is_a_pickle(runs):
    full, adapter = runs.train("full", max_steps=2), runs.train("lora", max_steps=2, **LORA)
    for out in (full, adapter):
        assert_same_tensors(out / "checkpoint-2", out)
        assert TrainerState.load_from_json(out / "checkpoint-2/trainer_state.json").global_step == 2
        assert {path.suffix for path in out.glob("checkpoint-2/**/*.*")} == {
            ".json",
            ".safetensors",
            ".jinja",
        }
    model = AutoModelForImageTextToText.from_pretrained(full / "checkpoint-2")
    assert torch.equal(model.lm_head.weight, tensors_in(full)["lm_head.weight"])
    loaded = PeftModel.from_pretrained(model, adapter / "checkpoint-2")
    assert all(p.any() for name, p in loaded.named_parameters() if "q_proj.lora_B" in name)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"data_seed": 1}, "cannot be resumed, because .*seed.* is now"),
        ({"per_device_train_batch_size": 3}, "cannot be resumed, because .* was 2 and is now 3"),
        (LORA, 'finetuning_type was "full" and is now "lora"'),
        ({"bf16": True}, "does not fit this run: it lacks .*/master"),
        ({"pure_bf16": True}, "first_moment as torch.float32, and this run as torch.bfloat16"),
        ({"freeze_multi_modal_projector": False}, "it lacks model.visual.merger"),
        ({"max_steps": 1}, "at step 2, past this run's end at step 1"),
        ({"resume_from_checkpoint": False}, "already holds files"),
        ({"resume_from_checkpoint": "nowhere"}, "nowhere is not a folder"),
    ],
)
def test_a_resume_that_would_be_another_run_is_refused(runs, settings, message):
    out = runs.stop(2)
    with pytest.raises(TigonError, match=message):
        runs.train(**settings)
    assert saved_steps(out) == [2]
    assert len(runs.batches) == 2


def test_other_changes_are_named_and_a_finished_run_can_be_made_longer(runs, capsys):
    runs.train(max_steps=2)
    with pytest.raises(TigonError, match=r"finished model.*resume_from_checkpoint: true .* checkpoint-2"):
        runs.train(max_steps=3)
    out = runs.train(max_steps=3, resume_from_checkpoint=True)
    assert "after step 2 of 3\n  max_steps was 2 and is now 3\n" in capsys.readouterr().out
    assert (len(runs.batches), trainer_state(out)["global_step"]) == (3, 3)


def test_a_checkpoint_that_is_newer_damaged_or_trainers_is_refused(runs):
    checkpoint = runs.stop(1) / "checkpoint-1"

    def assert_refused(message):
        with pytest.raises(TigonError, match=message):
            runs.train()

    tensors = checkpoint / "training_state/tensors.safetensors"
    tensors.write_bytes(tensors.read_bytes()[:-1])
    assert_refused(r"damaged \(tensors.safetensors.*an earlier one")
    edit_state(checkpoint, lambda state: state.pop("history"))
    assert_refused("damaged .*history")
    edit_state(checkpoint, lambda state: state.update(format_version=3))
    assert_refused("format version 3, .* up to 2. Upgrade")
    shutil.rmtree(checkpoint / "training_state")
    assert_refused("no optimizer state")
    (checkpoint / "optimizer.pt").write_bytes(b"never read")
    (checkpoint.parent / ".unfinished").unlink()
    assert_refused("LLaMA-Factory, whose pickled .* give it as model_name_or_path")


def test_an_overwritten_runs_checkpoints_are_never_resumed_and_are_removed_at_the_first_save(runs):
    unbroken = runs.train("unbroken", max_steps=4, seed=1)
    runs.train(max_steps=4, save_steps=3)
    out = runs.stop(1, max_steps=4, seed=1, overwrite_output_dir=True)
    assert (saved_steps(out), saved_steps(out / "superseded-1")) == ([1], [3, 4])
    assert_same_tensors(runs.train(max_steps=4, seed=1), unbroken)
    runs.stop(3, save_steps=2, overwrite_output_dir=True)
    assert saved_steps(out) == [2, 3]
    assert not list(out.glob("superseded-*"))


def test_going_back_to_an_earlier_checkpoint_keeps_the_later_ones_apart(runs):
    out = runs.train(max_steps=3, save_steps=1)
    runs.train(max_steps=3, resume_from_checkpoint=out / "checkpoint-1")
    assert (saved_steps(out), saved_steps(out / "superseded-1")) == ([1, 3], [2, 3])
    assert_same_tensors(out, out / "superseded-1/checkpoint-3")
    assert_same_tensors(runs.train("other", max_steps=3, resume_from_checkpoint=out / "checkpoint-1"), out)
    with pytest.raises(TigonError, match="finished model"):
        runs.train("other", resume_from_checkpoint=out / "checkpoint-1")
    with pytest.raises(TigonError, match="is a checkpoint in output_dir"):
        runs.train(model_name_or_path=out / "checkpoint-1", overwrite_output_dir=True)


def test_a_run_that_died_before_its_first_checkpoint_starts_again(runs):
    with pytest.raises(TigonError, match="holds no checkpoint"):
        runs.train(resume_from_checkpoint=True)
    with pytest.raises(ZeroDivisionError):
        runs.train(during=lambda _, n: 1 / (4 - n))
    out = runs.train(max_steps=1)
    assert len((out / "trainer_log.jsonl").read_text().splitlines()) == 1


def test_a_stop_saves_the_whole_state_whatever_the_save_keys_say(runs):
    out = runs.stop(2, max_steps=3, save_steps=1, save_only_model=True)
    assert [path.parent.name for path in out.glob("*/training_state")] == ["checkpoint-2"]
    assert saved_steps(runs.stop(2, "never", save_strategy="no")) == [2]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_a_checkpoint_from_before_a_key_existed_resumes(runs):
    def forget(state):
        for key in ("force_router_balance", "global_batch_size", "micro_batch_size"):
            del state["settings"][key]

    unbroken = runs.train("unbroken", max_steps=3)
    runs.stop(2, max_steps=3)
    edit_state(runs.folder / "out/checkpoint-2", forget)
    assert_same_tensors(runs.train(max_steps=3), unbroken)
    assert len(runs.batches) == 3 + 3
