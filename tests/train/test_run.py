"""`tigon train` from the config file to the output folder."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import TrainerState

from support.devices import TUNED
from support.hosts.mllm_demo import stock_loss
from tigon.demo.model import save_untrained_model
from tigon.engine.step import TrainingStep
from tigon.errors import TigonError
from tigon.train import setup

DEVICES = ["cpu", TUNED]


def amend(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture
def small_job(tmp_path):
    save_untrained_model(tmp_path / "model", ["Say a number"], seed=0)
    rows = [{"instruction": "Say a number", "output": "7" * length} for length in range(1, 6)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    return {"model_name_or_path": tmp_path / "model", "dataset": tmp_path / "rows.json", "max_steps": 2}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["qwen3_vl", "qwen3_vl_moe"])
@pytest.mark.parametrize("device", DEVICES)
def test_image_chats_train_into_a_model_that_transformers_loads(
    shared, write_release, tigon_train, tmp_path, model_type, device
):
    data, out = shared / "data/llamafactory/data", tmp_path / "out"
    folder, _ = write_release(model_type, tokenizer=shared / "models/Qwen3-VL-tokenizer")
    log = tigon_train(
        model_name_or_path=folder,
        dataset="mllm_demo",
        dataset_dir=data,
        freeze_multi_modal_projector=False,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        num_train_epochs=4,
        learning_rate=1e-2,
        use_cpu=device == "cpu",
    )
    assert log[0]["loss"] == pytest.approx(stock_loss(folder, data), rel=1e-5)
    losses = [*(entry["loss"] for entry in log), stock_loss(out, data)]
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < losses[0] - 1
    assert TrainerState.load_from_json(out / "trainer_state.json").global_step == 4

    before, after = load_file(folder / "model.safetensors"), load_file(out / "model.safetensors")
    assert {name: t.shape for name, t in after.items()} == {name: t.shape for name, t in before.items()}
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if ".visual." in name and ".visual.merger." not in name}


@pytest.mark.parametrize("switch", ["bf16", "pure_bf16"])
@pytest.mark.parametrize("device", DEVICES)
def test_bf16_training_learns(small_job, tigon_train, switch, device):
    log = tigon_train(
        **small_job | {switch: True, "max_steps": 12}, learning_rate=1e-2, use_cpu=device == "cpu"
    )
    assert log[-1]["loss"] < log[0]["loss"] / 2


def test_a_run_says_what_it_does_and_what_it_ignores(small_job, tigon_train, capsys):
    tigon_train(**small_job, deepspeed="z3.json", vision_lr=1e-6, image_max_pixels=2000)
    output = capsys.readouterr().out
    for expected in (
        "deepspeed: data_shard_size and expert_parallel_size",
        "vision_lr: freeze_vision_tower is true",
        "enlarges them to its own minimum, 4096",
        "rows.json: 5 samples",
        "Kernels\n",
        "Parameters\n",
        "step 2/2  loss ",
    ):
        assert expected in output


def test_a_run_repeats_exactly_and_overwrites_only_when_asked(small_job, tigon_train):
    job = small_job | {"per_device_train_batch_size": 2}
    first = tigon_train(**job)
    with pytest.raises(TigonError, match="overwrite_output_dir"):
        tigon_train(**job)
    assert tigon_train(**job, overwrite_output_dir=True) == first
    assert tigon_train(**job, overwrite_output_dir=True, data_seed=1) != first


def test_bad_data_is_found_before_the_weights_load(small_job, tigon_train, tmp_path):
    (tmp_path / "model/model.safetensors").unlink()
    (tmp_path / "rows.json").write_text('[{"instruction": "No output"}]')
    with pytest.raises(TigonError, match=r"rows\.json, row 1"):
        tigon_train(**small_job)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("config.json", "has no config.json"),
        ("tokenizer.json", "has no tokenizer"),
        ("chat_template.jinja", "has no chat template"),
        ("preprocessor_config.json", "no readable preprocessor_config.json"),
    ],
)
def test_a_file_missing_from_the_model_is_named(small_job, tigon_train, tmp_path, name, message):
    (tmp_path / "model" / name).unlink()
    with pytest.raises(TigonError, match=message):
        tigon_train(**small_job)


def test_a_run_whose_every_step_is_skipped_fails(small_job, tigon_train, tmp_path, capsys):
    weights = {name: t.clone() for name, t in load_file(tmp_path / "model/model.safetensors").items()}
    weights["lm_head.weight"][0, 0] = torch.nan
    save_file(weights, tmp_path / "model/model.safetensors")
    with pytest.raises(TigonError, match="No step had a finite gradient"):
        tigon_train(**small_job)
    assert "step 2 skipped" in capsys.readouterr().out


def test_running_out_of_memory_names_the_settings_to_change(small_job, tigon_train, monkeypatch):
    class Greedy(TrainingStep):
        def run(self, *arguments, **options):
            return torch.empty(2**60, dtype=torch.uint8)

    monkeypatch.setattr(setup, "TrainingStep", Greedy)
    with pytest.raises(TigonError, match=r"(?s)Out of memory on cpu.*per_device_train_batch_size \(8\)"):
        tigon_train(**small_job)


def test_a_diverged_run_fails_and_leaves_the_earlier_model(small_job, tigon_train, tmp_path):
    tigon_train(**small_job)
    before = {file: file.read_bytes() for file in (tmp_path / "out").glob("[!.]*.*")}
    del before[tmp_path / "out/trainer_log.jsonl"]
    with pytest.raises(TigonError, match=r"not finite .* lower learning_rate"):
        tigon_train(**small_job, learning_rate=1e30, weight_decay=1e30, overwrite_output_dir=True)
    assert {file: file.read_bytes() for file in before} == before
    assert [path.parent.name for path in (tmp_path / "out").rglob("checkpoint-*")] == ["superseded-1"]


def test_text_alone_cannot_train_a_model_whose_language_model_is_frozen(small_job, tigon_train):
    with pytest.raises(TigonError, match="no sample has an image"):
        tigon_train(**small_job, freeze_language_model=True, freeze_vision_tower=False)


@pytest.mark.parametrize("key", ["attn_implementation", "_attn_implementation"])
def test_a_config_that_names_flash_attention_trains_without_it(small_job, tigon_train, tmp_path, key):
    amend(tmp_path / "model/config.json", **{key: "flash_attention_2"})
    assert len(tigon_train(**small_job)) == 2


def test_a_config_that_transformers_cannot_build_is_named(small_job, tigon_train, tmp_path):
    path = tmp_path / "model/config.json"
    amend(path, text_config=json.loads(path.read_text())["text_config"] | {"pad_token_id": 10**6})
    with pytest.raises(TigonError, match="cannot build the model"):
        tigon_train(**small_job)


@pytest.mark.parametrize("change", [{"do_resize": False}, {"size": {"height": 64, "width": 64}}])
def test_a_processor_that_cannot_fit_images_to_patches_is_named(small_job, tigon_train, tmp_path, change):
    amend(tmp_path / "model/preprocessor_config.json", **change)
    with pytest.raises(TigonError, match=r"Copy .* from the model"):
        tigon_train(**small_job)


def test_a_model_in_an_unknown_users_home_is_named(small_job, tigon_train):
    with pytest.raises(TigonError, match="~no-one/model is not a folder"):
        tigon_train(**small_job | {"model_name_or_path": "~no-one/model"})
