"""Whole models with their GEMMs in MXFP8, and what GPUs other than Hopper choose for both recipes."""

import pickle
from pathlib import Path

import pytest
import torch

from support.accelerated import pack
from support.chats import chat, long_chats
from support.families import build
from support.fp8 import CPU, IDS, gradient_error, new_step, results, wide
from support.parallel.clusters import log_of, write_config, write_inputs
from support.recipes import small_run_alone, tiny_model
from support.runs import tensors_in
from support.scaled_mm import imitating_a_b200
from tigon import TigonError, accelerate
from tigon.cli.train import train
from tigon.config.step_settings import Lora


def mx_step(family, device, **settings):
    return new_step(family, device, fp8_recipe="mxfp8", **settings)


@pytest.mark.parametrize(
    ("family", "method"), [("llama", None), ("qwen3_moe", Lora(dropout=0.1)), ("qwen3_5_moe", None)]
)
def test_gradients_differ_from_bf16s_by_the_formats_noise(device, family, method):
    chats = [long_chats(family)]
    ours = results(mx_step(family, device, method=method), chats)
    plain = results(new_step(family, device, fp8=False, method=method), chats)
    assert ours[0] == pytest.approx(plain[0], rel=0.01)
    assert 0.03 < gradient_error(ours, plain) < 0.25
    assert (ours[1].norm() / plain[1].norm()).item() == pytest.approx(1, abs=0.03)


def test_cached_weights_follow_each_update(device):
    cached, uncached = (
        mx_step("qwen3_moe", device, learning_rate=1e-2, deterministic=True) for _ in range(2)
    )
    uncached.memory.fp8_cache.release()
    batches = [pack([chat(40 + n)], cached.model.config) for n in range(2)]
    losses = [
        [step.run(batches, waits_for_update=False).loss.item() for _ in range(3)]
        for step in (cached, uncached)
    ]
    torch.use_deterministic_algorithms(False)
    assert losses[0] == losses[1] and losses[0][-1] < losses[0][0]
    assert len(cached.memory.fp8_cache.fp8.copies) == 4 + 2


def test_graphs_follow_the_weights(gpu_device):
    replayed, eager = (
        mx_step("qwen3_moe", gpu_device, cuda_graphs=on, learning_rate=1e-3) for on in (True, False)
    )
    batches = [pack([chat(100 + n)], eager.model.config) for n in range(2)]
    losses = [[step.run(batches).loss.item() for _ in range(6)] for step in (replayed, eager)]
    assert replayed.memory.graphs.captured and losses[0] == pytest.approx(losses[1], rel=0.03)


def test_accelerate_switches_between_the_recipes():
    model, logits = wide("qwen3_moe"), {}
    for precision in ("auto", "fp8", "mxfp8"):
        report = accelerate(model, precision=precision)
        logits[precision] = model(IDS).logits
    assert "MXFP8 in 9 of" in str(report) and "emulated" in str(report)
    assert not any(torch.equal(logits["mxfp8"], logits[other]) for other in ("auto", "fp8"))
    assert torch.equal(pickle.loads(pickle.dumps(model))(IDS).logits, logits["mxfp8"])
    accelerate(model, precision="fp8")
    assert torch.equal(model(IDS).logits, logits["fp8"])
    with pytest.raises(TigonError, match="whose sides are no multiples of 32"):
        accelerate(build("llama", hidden_size=48), precision="mxfp8")


@pytest.mark.parametrize(("recipe", "has_grouped_gemms"), [("fp8", False), ("mxfp8", True)])
def test_experts_stay_in_bf16_where_torch_has_no_scaled_grouped_gemm(recipe, has_grouped_gemms):
    chats = [[chat(40), chat(50)]]
    plain = results(new_step("qwen3_moe", CPU, fp8=False), chats)
    with imitating_a_b200() as calls:
        step = new_step("qwen3_moe", CPU, fp8_recipe=recipe)
        ours = results(step, chats)
    assert ours[0] == pytest.approx(plain[0], rel=0.01) and 0.03 < gradient_error(ours, plain) < 0.25
    assert calls["dense"] and bool(calls["grouped"]) == has_grouped_gemms
    assert "torch's scaled GEMMs" in str(step.report)
    assert ("but not in 1 expert modules" in str(step.report)) != has_grouped_gemms
    cache = step.memory.fp8_cache
    assert len(cache.fp8.copies) == (6 if has_grouped_gemms else 4) and not cache.may_defer_wgrads


@pytest.mark.usefixtures("fp8_at_any_size")
def test_a_run_resumes_exactly_and_a_quantised_base_trains(tmp_path, capsys):
    inputs = write_inputs(tmp_path, rows=16)

    def run(name, **settings):
        train(write_config(inputs, tmp_path / name, **settings), [])
        return [entry["loss"] for entry in log_of(tmp_path / name) if "loss" in entry]

    ours = run("ours", precision="mxfp8", save_steps=2)
    assert "and GEMMs in MXFP8" in capsys.readouterr().out
    assert run("resumed", precision="mxfp8", resume_from_checkpoint=tmp_path / "ours/checkpoint-2") == ours
    torch.testing.assert_close(
        tensors_in(tmp_path / "resumed"), tensors_in(tmp_path / "ours"), rtol=0, atol=0
    )
    lora = {"finetuning_type": "lora", "lora_target": "all,experts", "quantization_bit": 8}
    adapted, plain = run("lora", precision="mxfp8", **lora), run("plain", precision="bf16", **lora)
    assert adapted != plain and adapted == pytest.approx(plain, rel=0.01)


@pytest.mark.parametrize(
    ("recipe", "family"), [("qwen3-vl-30b-b200", "qwen3_vl_moe"), ("qwen3.5-vl-35b-b200", "qwen3_5_moe")]
)
def test_a_recipe_scaled_down_learns_within_one_percent_of_bf16(tmp_path, recipe, family):
    """It meets the same samples again and again, so that its loss can fall."""
    shared = {"shared_expert_intermediate_size": 32} if family == "qwen3_5_moe" else {}
    model = tiny_model(tmp_path, family, moe_intermediate_size=32, **shared)
    settings = {"max_steps": 10, "max_samples": 8, "micro_batch_size": 8, "learning_rate": 2e-3}
    losses = {}
    for precision in ("bf16", "mxfp8"):
        train(Path(f"{recipe}-{precision}"), small_run_alone(model, tmp_path / precision, **settings))
        losses[precision] = [entry["loss"] for entry in log_of(tmp_path / precision) if "loss" in entry]
    assert losses["mxfp8"] != losses["bf16"] and losses["mxfp8"] == pytest.approx(losses["bf16"], rel=0.01)
    assert losses["mxfp8"][-1] < 0.9 * losses["mxfp8"][0]
