"""`tigon plan`, and `auto` in `tigon train`."""

import json
from pathlib import Path

import pytest
import torch
import yaml
from typer.testing import CliRunner

from support.data.jobs import chat_row, write_rows
from support.plans import LLAMA_1B, config_for
from support.runs import trainer_state
from tigon.checkpoint import hub
from tigon.cli import app
from tigon.cli.train import train
from tigon.config.load import read_config
from tigon.config.recipes import RECIPES
from tigon.demo.model import save_untrained_model
from tigon.errors import TigonError
from tigon.plan import resolve
from tigon.plan.cluster import hypothetical_cluster
from tigon.runtime.gpus import find_gpu, known_gpus, recognize
from tigon.runtime.host_group import SINGLE_PROCESS
from tigon.train.out_of_memory import explaining_out_of_memory

SMALL = (f"--model_name_or_path={LLAMA_1B}", "dataset=absent", "bf16=true")


@pytest.fixture(autouse=True)
def no_hub(monkeypatch, tmp_path):
    monkeypatch.setattr(hub, "snapshot_download", lambda name, **_: pytest.fail(f"fetched {name}"))
    monkeypatch.chdir(tmp_path)


def printed(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False).stdout


def planned(*arguments):
    return json.loads(printed(*arguments, "--json"))


@pytest.mark.parametrize(
    ("name", "gpu", "gpus", "billions", "batch", "key"),
    [
        ("moe-30b-zero3", "h100", 8, 31.07, 32, "expert_parallel_size"),
        ("vl-8b-zero3", "a100", 4, 8.77, 8, "data_shard_size"),
        ("llama-1b-pretrain", "h100", 8, 1.24, 94 * 32 * 8, None),
    ],
)
def test_a_reported_setup_gets_a_layout_that_fits(shared, name, gpu, gpus, billions, batch, key):
    found = planned(shared / f"data/users/{name}.yaml", "--gpu", gpu, "--gpus", gpus)
    assert found["fits"] and found["peak_memory_gib"] < found["usable_memory_gib"]
    assert (round(found["parameters"] / 1e9, 2), found["global_batch_size"]) == (billions, batch)
    assert key is None or found["layout"][key] == gpus
    assert sum(found["seconds"].values()) == pytest.approx(found["step_seconds"], abs=1e-4)
    assert sum(found["memory_gib"].values()) == pytest.approx(found["peak_memory_gib"], abs=0.05)
    assert found["data"].startswith("assumed") and "The data was not read" in found["caveats"][0]
    assert len(found["alternatives"]) == 4 and all(each["reason"] for each in found["alternatives"])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, each in RECIPES.items() if each.precision == "bf16"])
def test_a_recipe_is_planned_in_its_own_layout_and_marked(name):
    found, settings = planned(name), RECIPES[name].settings
    assert (found["gpu"], found["gpus"], found["predicted"]) == (RECIPES[name].gpu, RECIPES[name].gpus, True)
    assert all(
        found["layout"][key] == settings[key] for key in found["layout"] if key.endswith("parallel_size")
    )
    assert found["fits"] and any("BENCHMARK ONLY" in caveat for caveat in found["caveats"])
    assert any("never been timed on this GPU" in caveat for caveat in found["caveats"]) == (
        found["gpu"] != "h100"
    )


def test_narrow_precisions_are_planned_where_the_gpu_has_them():
    wide, narrow = (planned(f"qwen3-vl-30b-gb200-{precision}") for precision in ("bf16", "mxfp8"))
    assert narrow["step_seconds"] < wide["step_seconds"] and "MXFP8 GEMMs are assumed" in str(
        narrow["caveats"]
    )
    with pytest.raises(TigonError, match="h100 has nothing narrower than fp8"):
        printed("qwen3-vl-30b-gb200-mxfp8", "--gpu", "h100")


def test_fp8_speeds_up_the_experts_only_where_they_have_such_gemms():
    seconds = {
        precision: planned(f"qwen3-vl-30b-gb200-{precision}")["seconds"]["experts"]
        for precision in ("bf16", "fp8", "mxfp8")
    }
    assert seconds["mxfp8"] < seconds["fp8"] == seconds["bf16"]


def test_fp8_is_faster_on_every_gpu_that_has_it():
    for gpu in ("h100", "b200", "l40s"):
        wide, narrow = (planned(*SMALL, f"fp8={on}", "--gpu", gpu) for on in (False, True))
        assert narrow["step_seconds"] < wide["step_seconds"]
        assert ("FP8 GEMMs are assumed" in str(narrow["caveats"])) == (gpu != "h100")
    with pytest.raises(TigonError, match="a100 has nothing narrower than bf16"):
        printed(*SMALL, "precision=fp8", "--gpu", "a100")


def test_fp8_takes_only_spare_memory_and_is_faster_for_it():
    def with_fp8(*keys):
        return planned(
            *SMALL, "finetuning_type=full", "fp8=true", "micro_batch_size=1", *keys, "--gpu", "h100"
        )

    cached, recomputing = with_fp8(), with_fp8("recompute=mlp")
    in_layers = 2048 * (16 * (2 * 2048 + 2 * 512) + 15 * 3 * 8192)
    assert cached["memory_gib"]["fp8"] == round(2 * in_layers / 2**30, 2)
    assert recomputing["memory_gib"]["fp8"] == 0
    assert cached["seconds"]["products"] < recomputing["seconds"]["products"]


def test_fp8_is_planned_as_bf16_where_a_run_would_leave_it_so():
    short = (*SMALL, "finetuning_type=full", "cutoff_len=64", "micro_batch_size=1", "--gpu", "h100")
    wide, narrow = (planned(*short, f"fp8={on}") for on in (False, True))
    assert (narrow["seconds"], narrow["memory_gib"]) == (wide["seconds"], wide["memory_gib"])


def test_what_does_not_fit_has_no_speed_and_is_not_written():
    too_large = (*SMALL, "model_name_or_path=Qwen/Qwen3-VL-32B", "finetuning_type=full", "--gpu", "rtx-4090")
    found = planned(*too_large)
    assert (found["fits"], found["tokens_per_second_per_gpu"]) == (False, None) and found["would_fit_with"]
    assert "It would fit with any one of\n  --gpus" in printed(*too_large)
    with pytest.raises(TigonError, match="0 settings fit"):
        printed(*too_large, "output_dir=out", "--write", "best.yaml")
    assert not Path("best.yaml").exists()


@pytest.mark.parametrize("pick", [1, 3])
def test_a_written_config_is_planned_as_it_was_shown(pick):
    job, cluster = (*SMALL, "finetuning_type=full", "output_dir=out"), ("--gpu", "h100", "--gpus", 4)
    found = planned(*job, *cluster, "--write", "best.yaml", "--pick", pick)
    shown, again = [found, *found["alternatives"]][pick - 1], planned("best.yaml", *cluster)
    assert all(again[key] == shown[key] for key in ("layout", "micro_batch_size", "step_seconds"))
    assert again["global_batch_size"] == 32
    with pytest.raises(TigonError, match="exists"):
        printed(*job, *cluster, "--write", "best.yaml")


def test_a_user_s_own_figures_count():
    Path("half.toml").write_text('like = "h100"\ntflops = 494.5\nmemory_tb_s = 1.675\n')
    whole, half = (planned(*SMALL, "micro_batch_size=8", "--gpu", gpu) for gpu in ("h100", "half.toml"))
    assert half["step_seconds"] == pytest.approx(2 * whole["step_seconds"], rel=0.01)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tflops = 100", "memory_gib: field required"),
        ('like = "h1000"', "h1000 is not one of"),
        ('like = "h100"\ntflop = 3', "tflop: extra inputs"),
        ('like = "h100"\ntflops = nan', "tflops"),
        ("like: h100", "not valid TOML"),
    ],
)
def test_a_bad_gpu_file_is_refused(text, message):
    Path("gpu.toml").write_text(text)
    with pytest.raises(TigonError, match=message):
        printed(*SMALL, "--gpu", "gpu.toml")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--gpu", "h10"), "Did you mean h100"),
        (("--gpus", 8, "--per-node", 3), "must divide"),
        (("--tokens", 5000), "above cutoff_len"),
        (("cutoff_len=1e11",), "too long to plan"),
        (("--images", 1), "reads only text"),
        (("micro_batch_size=3",), "must divide the 8 samples"),
        (("--gpus", 8, "tensor_parallel_size=3"), "It would work with tensor_parallel_size"),
        (("--pick", 2), "Add --write"),
    ],
)
def test_a_bad_question_is_refused(arguments, message):
    with pytest.raises(TigonError, match=message):
        printed(*SMALL, "--gpu", "h100", *arguments)


@pytest.mark.parametrize(
    ("name", "entry"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA H20", "h20"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("Tesla V100", None),
    ],
)
def test_a_card_is_known_by_its_name(name, entry):
    assert recognize(name) == known_gpus().get(entry)


@pytest.fixture
def job():
    save_untrained_model(Path("model"), ["Say a number"], seed=0)
    write_rows(Path("rows.jsonl"), [chat_row("Say <n>", "7" * count) for count in range(1, 13)])
    settings = {"model_name_or_path": "model", "dataset": "rows.jsonl", "finetuning_type": "full"}
    settings |= {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 8, "num_train_epochs": 2}
    settings |= {"logging_steps": 1, "learning_rate": 1e-3, "save_strategy": "no", "use_cpu": True}
    Path("job.yaml").write_text(yaml.safe_dump(settings | {"output_dir": "plain"}))
    return Path("job.yaml")


def test_the_data_is_read_for_its_lengths_and_no_cache_is_written(job):
    found = planned(job, "tokenized_path=cache", "--gpu", "h100")
    assert found["data"].startswith("from 12 rows") and not found["caveats"] and not Path("cache").exists()


def test_auto_regroups_without_changing_the_run_and_saves_what_it_chose(job, monkeypatch, capsys):
    def figures(folder):
        log = [entry for entry in trainer_state(Path(folder))["log_history"] if "loss" in entry]
        return [entry[key] for entry in log for key in ("epoch", "loss", "grad_norm")]

    train(job)
    with monkeypatch.context() as patch:
        patch.setattr(resolve, "local_cluster", lambda *_: hypothetical_cluster(find_gpu("h100"), 1))
        train(job, ["output_dir=auto"])
    said = capsys.readouterr().out
    assert "micro_batch_size: 8 (auto), in place of 1" in said and "predicted: " in said
    assert len(figures("plain")) == 12 and figures("auto") == pytest.approx(figures("plain"), rel=1e-4)

    saved, _ = read_config(Path("auto/tigon_config.yaml"))
    assert (saved.micro_batch_size, saved.global_batch_size, saved.data_shard_size) == (8, 8, 1)
    train(Path("auto/tigon_config.yaml"), ["output_dir=again"])
    assert figures("again")[1::3] == figures("auto")[1::3]


def test_a_written_config_is_taken_when_ranks_get_unequal_numbers_of_micro_batches():
    cluster = ("--gpu", "h100", "--gpus", 2)
    keys = ("per_device_train_batch_size=3", "gradient_accumulation_steps=2", "micro_batch_size=4")
    undivided = (f"{kind}_parallel_size=1" for kind in ("pipeline", "tensor", "context"))
    planned(*SMALL, *keys, *undivided, "output_dir=out", *cluster, "--write", "best.yaml")
    again = planned("best.yaml", *cluster)
    assert (again["global_batch_size"], again["micro_batch_size"], again["micro_batches"]) == (12, 4, 2)


def test_the_config_that_a_resumed_run_saves_starts_from_the_first_step(job):
    train(job, ["save_strategy=steps", "max_steps=1"])
    train(job, ["max_steps=2", "resume_from_checkpoint=true", "overwrite_output_dir=true"])
    saved = Path("plain/tigon_config.yaml")
    with pytest.raises(TigonError, match="already holds files"):
        train(saved)
    train(saved, ["output_dir=again"])
    assert trainer_state(Path("again"))["global_step"] == 2


@pytest.mark.parametrize(
    ("keys", "device"),
    [({"micro_batch_size": 4}, "cpu"), ({"global_batch_size": 16}, "cpu"), ({}, "cuda")],
    ids=str,
)
def test_running_out_of_memory_names_the_key_that_decides_the_micro_batch(keys, device):
    with (
        pytest.raises(TigonError, match="micro_batch_size") as refusal,
        explaining_out_of_memory(config_for(LLAMA_1B, **keys), torch.device(device), SINGLE_PROCESS),
    ):
        raise torch.OutOfMemoryError
    assert "gradient_accumulation_steps" not in str(refusal.value)


def test_data_whose_rows_are_bad_is_assumed_and_the_fault_is_named(job):
    found = planned(job, "stage=dpo", "--gpu", "h100")
    assert found["data"].startswith("assumed") and "rows.jsonl" in found["caveats"][0]


def test_the_assumed_size_of_a_node_is_shown():
    assert "on 12 x h100 (6 a node)" in printed(*SMALL, "--gpu", "h100", "--gpus", 12)
    assert planned(*SMALL, "--gpu", "h100", "--gpus", 11)["per_node"] == 1


def test_the_whole_runs_time_is_that_of_the_steps_that_it_takes(runs):
    settings = {"num_train_epochs": 1.5, "per_device_train_batch_size": 3, "val_size": 2}
    found = planned(runs.config(**settings), "--gpu", "h100")
    assert found["steps"] == trainer_state(runs.train(**settings))["global_step"] == 5
    assert found["run_seconds"] == pytest.approx(5 * found["step_seconds"], abs=1e-3)
    assert "days for 1,000,000 steps" in printed(*SMALL, "max_steps=1e6", "--gpu", "h100")
    assert "its length is unknown" in printed(*SMALL, "--gpu", "h100")
