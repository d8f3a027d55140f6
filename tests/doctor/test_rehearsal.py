"""Rehearsing a config: the stand-in that it makes, and whole rehearsals on the CPU."""

import json
import math
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from support.parallel.clusters import write_config, write_inputs
from tigon.checkpoint.hub import read_model_config
from tigon.cli import app
from tigon.config.load import checked_config
from tigon.doctor.jobs import stand_in
from tigon.doctor.rehearsal import _bounds_for, _compare
from tigon.errors import TigonError


def rehearse(config, *arguments):
    result = CliRunner().invoke(app, ["doctor", str(config), *arguments, "--json"], catch_exceptions=False)
    findings = {finding["check"]: finding for finding in json.loads(result.stdout)["findings"]}
    assert result.exit_code == any(finding["status"] == "failed" for finding in findings.values())
    return findings


@pytest.mark.slow
@pytest.mark.usefixtures("no_gpu")
def test_a_rehearsal_passes_the_ranks_and_notices_a_resume_that_loses_the_optimizer_state(tmp_path, plant):
    plant(
        """
        from tigon.train import training_state as module
        copy = module._copy_into
        module._copy_into = lambda e, *rest: copy({n: e[n] for n in e if "moment" not in n}, *rest)
        """
    )
    config = write_config(write_inputs(tmp_path), tmp_path / "out", cutoff_len=128, report_to="wandb")
    before = set(tmp_path.iterdir())
    found = rehearse(config, "expert_parallel_size=2", "--gpus=2", f"--folder={tmp_path}")
    statuses = {check: finding["status"] for check, finding in found.items()}
    assert statuses == {"layout": "ok", "reference": "ok", "training": "ok", "resuming": "failed"}, found
    assert "2 of 3 layers" in found["layout"]["detail"]
    assert "expert_parallel_size: 2" in found["training"]["detail"]
    # The step after the save comes before any update from the lost state.
    assert found["resuming"]["figures"]["loss"][0] == pytest.approx(found["reference"]["figures"]["loss"][2])
    assert set(tmp_path.iterdir()) == before


@pytest.fixture
def stand_in_for(monkeypatch, tmp_path):
    """Cuts a published model for a machine with 78 GiB, without writing its weights."""
    monkeypatch.setattr(stand_in, "_write_model", lambda *_, **__: None)
    memory = SimpleNamespace(available=78 * 2**30)
    monkeypatch.setattr(stand_in, "psutil", SimpleNamespace(virtual_memory=lambda: memory))

    def make(model, gpus, **settings):
        settings |= {"model_name_or_path": model, "dataset": "absent", "output_dir": "out", "use_cpu": True}
        settings |= {"finetuning_type": "full", "bf16": True, "per_device_train_batch_size": 1}
        made = stand_in.make_stand_in(checked_config(settings, "test"), gpus, "h100", None, tmp_path)
        return made, read_model_config(tmp_path / made["settings"]["model_name_or_path"]).get_text_config()

    return make


def test_a_stand_in_keeps_the_width_and_the_layout(stand_in_for):
    made, text = stand_in_for("Qwen/Qwen3-VL-30B-A3B-Thinking", 8, expert_parallel_size=8, data_shard_size=8)
    assert (text.num_hidden_layers, text.hidden_size, text.num_experts) == (2, 2048, 128)
    for run, ranks in ((made["first"], 8), (made["resumed"], 4)):
        assert run["size"] == run["settings"]["expert_parallel_size"] == ranks
        assert run["memory_bytes"] * ranks < 78 * 2**30


def test_a_job_of_several_nodes_keeps_each_kind_of_parallelism_and_of_layer_on_eight_ranks(stand_in_for):
    sizes = {"pipeline_parallel_size": 4, "context_parallel_size": 2, "expert_parallel_size": 16}
    made, text = stand_in_for("Qwen/Qwen3.5-122B-A10B", 64, tensor_parallel_size=1, **sizes)
    assert (made["first"]["size"], made["first"]["node"]) == (8, 4)
    assert all(made["first"]["settings"][key] > 1 for key in sizes)
    assert set(text.layer_types) == {"linear_attention", "full_attention"} and text.num_experts < 256


def test_a_stand_in_is_never_uploaded_over_the_users_model(stand_in_for):
    hub = {"push_to_hub": True, "hub_model_id": "me/model", "hub_token": "secret"}
    made, _ = stand_in_for("Qwen/Qwen3-VL-2B-Instruct", 2, **hub)
    assert made["settings"].keys().isdisjoint(hub)


def test_a_job_that_would_not_fit_its_gpus_is_refused_with_remedies(stand_in_for):
    with pytest.raises(TigonError, match=r"does not fit on 2 x h100\. It would with .*--gpus"):
        stand_in_for("Qwen/Qwen3-VL-30B-A3B-Thinking", 2)


@pytest.mark.parametrize(
    ("loss", "norm", "job", "status"),
    [
        (2.002, 1.01, "bf16", "ok"),
        (2.002, 1.0, "fp32", "failed"),
        (2.0, 1.05, "bf16", "failed"),
        (2.0, 1.05, "bf16 pairs", "ok"),
        (3.0, 2.0, "bf16 rollouts", "ok"),
        (3.0, 2.0, "fp32 rollouts", "failed"),
        (math.nan, 1.0, "bf16 rollouts", "failed"),
    ],
)
def test_a_run_is_held_to_the_bounds_of_its_job(loss, norm, job, status):
    bounds = _bounds_for({"precision": job[:4], "has_pairs": "pairs" in job, "rolls_out": "rollouts" in job})
    log, reference = [{"loss": loss, "grad_norm": norm}], [{"loss": 2.0, "grad_norm": 1.0}]
    assert _compare("training", "2 ranks", log, reference, bounds, 1.0).status == status
