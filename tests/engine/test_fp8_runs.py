"""Whole models with their GEMMs in FP8: under `accelerate`, in a step, and from a config."""

import copy
import pickle
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import Trainer, TrainingArguments

from support.accelerated import pack
from support.chats import chat, long_chats
from support.devices import ONE_GPU_PATH
from support.families import FAMILIES, build, cast_weights
from support.fp8 import CPU, IDS, gradient_error, new_step, results, wide
from support.parallel.clusters import Cluster, log_of, resize_model, write_config, write_inputs
from support.runs import tensors_in
from tigon import TigonError, accelerate, restore
from tigon.bench.convergence import MODELS, Experiment, tokenized
from tigon.cli.train import train
from tigon.config.step_settings import Lora, StepSettings
from tigon.engine.step import TrainingStep
from tigon.models.fp8 import marked_modules, shared_fp8
from tigon.objectives.dpo import Dpo
from tigon.ops.fp8 import state as fp8
from tigon.ops.library import kernels

pytestmark = pytest.mark.usefixtures("fp8_at_any_size")


@pytest.fixture
def calls(monkeypatch):
    """Records the calls of the operators that are asked about."""

    def watch(name):
        seen, operator = [], getattr(kernels, name)
        monkeypatch.setattr(kernels, name, lambda *arguments: seen.append(arguments) or operator(*arguments))
        return seen

    return watch


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("method", [None, Lora(dropout=0.1)], ids=["full", "lora"])
def test_gradients_differ_from_bf16s_by_the_formats_noise(device, family, method):
    """A GEMM's rounding errs by 4% to 6%, and a gradient here passes about twenty: 20% in all."""
    chats = [long_chats(family)]
    in_fp8, plain = (results(new_step(family, device, fp8=on, method=method), chats) for on in (True, False))
    assert in_fp8[0] == pytest.approx(plain[0], rel=0.01)
    assert 0.03 < gradient_error(in_fp8, plain) < 0.25
    assert (in_fp8[1].norm() / plain[1].norm()).item() == pytest.approx(1, abs=0.03)


def test_routers_gates_the_last_mlp_and_the_tower_stay_out():
    report = accelerate(model := wide("qwen3_5_moe"), precision="fp8")
    names = {
        name.rpartition(".")[2] for name, module in model.named_modules() if module in marked_modules(model)
    }
    assert names == {f"{part}_proj" for part in ("q", "k", "v", "o", "out", "gate", "up", "down")} | {
        "in_proj_qkv",
        "in_proj_z",
        "experts",
    }
    assert not marked_modules(model.model.visual) + marked_modules(model.model.language_model.layers[-1].mlp)
    assert "FP8 in 11 of the text layers' projections" in str(report) and "emulated" in str(report)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("recompute", ["mlp", "products", "layer"])
def test_recomputation_changes_nothing(device, family, recompute):
    chats = [long_chats(family)]
    kept, recomputed = (
        results(new_step(family, device, recompute=each, offload=offload, deterministic=True), chats)
        for each, offload in (("none", "none"), (recompute, "activations"))
    )
    torch.use_deterministic_algorithms(False)
    assert kept[0] == recomputed[0] and gradient_error(kept, recomputed) < 1e-6


@ONE_GPU_PATH
def test_weights_are_quantised_and_experts_written_once_a_step_until_memory_runs_out(device, calls):
    step, chats = new_step("qwen3_moe", device, learning_rate=1e-2), [[chat(40 + n)] for n in range(3)]
    batches = [pack(each, step.model.config) for each in chats]
    quantised, written = calls("fp8_cast_weights"), calls("experts_wgrad")
    for done in (1, 2):
        step.run(batches)
        assert (len(quantised), len(written)) == (done * (4 + 2), done * 2)
    cached = results(step, chats)
    with pytest.warns(UserWarning, match="starts again"):
        assert step.memory.replan_after_oom(batches) and not step.plan(batches[0]).levels
    uncached = results(step, chats)
    assert (len(quantised), len(written)) == (3 * (4 + 2), 3 * 2)  # None is added by the last run.
    assert cached[0] == uncached[0] and gradient_error(cached, uncached) < 0.02


@ONE_GPU_PATH
@pytest.mark.parametrize("precision", ["bf16", "pure_bf16"])
def test_an_update_that_is_not_waited_for_refreshes_the_fp8_copies(device, calls, precision):
    settings = {"learning_rate": 1e-2, "precision": precision, "deterministic": True}
    overlapped, plain = (new_step("qwen3_moe", device, **settings) for _ in range(2))
    batches = [pack([chat(40)], plain.model.config)]
    expected = [plain.run(batches).loss.item() for _ in range(4)]
    quantised = calls("fp8_cast_weights")
    assert [overlapped.run(batches, waits_for_update=False).loss.item() for _ in range(4)] == expected
    assert len(quantised) == 4 + 2

    overlapped.wait_for_update()
    for step in (overlapped, plain):
        for weight in step.trained.values():
            weight.data.mul_(2)
    losses = [step.run(batches).loss for step in (overlapped, plain)]
    torch.use_deterministic_algorithms(False)
    assert losses[0] == losses[1]


def test_expert_wgrads_are_deferred_only_as_far_as_memory_and_the_kernel_allow():
    memory, each = new_step("qwen3_moe", CPU).memory.fp8_cache, 640 * (128 + 256 + 256 + 64)

    def schedule(spare, pairs=(400,) * 6):
        """Spells a micro-batch that defers its wgrads as w, and one that computes them as x."""
        return "".join("wx"[not each] for each in memory.deferred_wgrads(pairs, spare))

    enough = each * 5 // 4  # A fifth is left for the memory model's error.
    assert [schedule(spare) for spare in (enough - 1, enough, 100 * each)] == ["xxxxxx", "wxwxwx", "wwwxwx"]
    assert schedule(enough, (4000, 400, 4000, 400)) == "xwxx"


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_graphs_follow_the_weights(gpu_device, family):
    replayed, eager = (
        new_step(family, gpu_device, cuda_graphs=on, learning_rate=1e-3) for on in (True, False)
    )
    batches = [pack([chat(100 + n)], eager.model.config) for n in range(2)]
    losses = [
        [step.run(batches, waits_for_update=False).loss.item() for _ in range(6)]
        for step in (replayed, eager)
    ]
    assert replayed.memory.graphs.captured and losses[0][-1] < 0.5 * losses[0][0]
    assert losses[0] == pytest.approx(losses[1], rel=0.03)


@ONE_GPU_PATH
@pytest.mark.parametrize("method", [None, Lora(("q_proj",), whole_modules=("o_proj",))], ids=["full", "lora"])
def test_a_reference_scores_as_the_model_does(device, method):
    step = TrainingStep(wide("llama"), StepSettings(method, Dpo(), fp8=True), device)
    assert "FP8 in 11 of" in str(step.report)
    loss, _ = step.accumulate([pack([chat(40), chat(50)], step.model.config)])
    assert loss.item() == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-6)


def test_the_limit_counts_fp8_gemms_as_faster():
    in_fp8, plain = (new_step("llama", CPU, fp8=on) for on in (True, False))
    batch = pack([chat(40)], plain.model.config)
    assert in_fp8.count_flops(batch) == plain.count_flops(batch) == plain.count_for_limit(batch)
    fast, usual = (step.count_for_limit.by_part(batch) for step in (in_fp8, plain))
    first_mlp = 6 * batch.tokens * 3 * 256 * 384
    assert (
        usual["mlp"] - fast["mlp"] == pytest.approx(first_mlp * (1 - 705 / 1273))
        and fast["loss"] == usual["loss"]
    )


def test_decoding_stays_in_bf16(calls):
    step, seen = new_step("qwen3_moe", CPU), calls("layer_forward")
    with step.decoding():
        step.model(IDS)
    assert seen and not any('"recipe": "fp8"' in str(arguments) for arguments in seen)
    step.model(IDS)
    assert any('"recipe": "fp8"' in str(arguments) for arguments in seen)


@ONE_GPU_PATH
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["autocast", "bf16"])
def test_under_trainer_fp8_follows_bf16s_loss(device, tmp_path, dtype):
    def losses(precision):
        accelerate(model := cast_weights(wide("qwen3_moe"), dtype), precision=precision)
        arguments = TrainingArguments(
            tmp_path,
            max_steps=6,
            learning_rate=3e-4,
            logging_steps=1,
            save_strategy="no",
            bf16=True,
            use_cpu=device.type == "cpu",
        )
        trainer = Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in IDS])
        trainer.train()
        return [entry["loss"] for entry in trainer.state.log_history[:-1]]

    in_fp8, plain = losses("fp8"), losses(None)
    assert (
        in_fp8 != plain
        and in_fp8 == pytest.approx(plain, abs=0.01 * plain[0])
        and in_fp8[-1] < 0.8 * in_fp8[0]
    )


def test_fp8_stays_on_until_it_is_turned_off():
    accelerate(model := wide("llama"))
    plain = model(IDS).logits
    accelerate(model, precision="fp8")
    in_fp8 = model(IDS).logits
    accelerate(model)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(each(IDS).logits, in_fp8) and not torch.equal(in_fp8, plain)
    assert shared_fp8(copy.deepcopy(model)) is not shared_fp8(model)
    accelerate(model, precision="auto")
    assert torch.equal(model(IDS).logits, plain)
    accelerate(model, precision="fp8")
    restore(model)
    assert not marked_modules(model)


def test_odd_sizes_are_reported_or_refused():
    report = accelerate(model := build("llama"), precision="fp8")
    assert "but not in 9 whose sides are no multiples of 16" in str(report)
    model(IDS, labels=IDS).loss.backward()
    with pytest.raises(TigonError, match="No GEMM would run in FP8: it cannot serve the 25 whose sides"):
        accelerate(build("llama", hidden_size=72), precision="fp8")
    with pytest.raises(TigonError, match="precision is 'FP8'"):
        accelerate(model, precision="FP8")


def test_wrappers_that_are_called_as_they_are_are_reported_or_refused():
    def with_dora(targets):
        return get_peft_model(wide("llama"), LoraConfig(target_modules=targets, use_dora=True))

    report = str(accelerate(with_dora(["q_proj"]), precision="fp8"))
    assert "FP8 in 9 of" in report and "but not in 2 that are wrapped or hooked" in report
    with pytest.raises(TigonError, match="cannot serve the 11 that are wrapped"):
        accelerate(with_dora("all-linear"), precision="fp8")


def test_a_gpu_without_fp8_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA A100")
    with pytest.raises(TigonError, match="The NVIDIA A100 has no FP8"):
        TrainingStep(wide("llama"), StepSettings(fp8=True), torch.device("cuda", 7))
    assert fp8.has_fp8(CPU)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"), rows=16)


def test_both_config_keys_train_alike_and_a_run_resumes_exactly(inputs, tmp_path, capsys):
    def run(name, **settings):
        train(write_config(inputs, tmp_path / name, gradient_accumulation_steps=2, **settings), [])
        return [entry["loss"] for entry in log_of(tmp_path / name) if "loss" in entry]

    ours, plain = run("ours", precision="fp8", save_steps=2), run("plain", bf16=True)
    output = capsys.readouterr().out
    assert "and GEMMs in FP8" in output and output.count("FP8 copies of the weights take") == 1
    assert ours != plain and ours == pytest.approx(plain, rel=0.01)
    assert run("theirs", fp8=True, bf16=True, resume_from_checkpoint=tmp_path / "ours/checkpoint-2") == ours
    torch.testing.assert_close(tensors_in(tmp_path / "theirs"), tensors_in(tmp_path / "ours"), rtol=0, atol=0)
    with pytest.raises(TigonError, match="precision: bf16 contradicts fp8: true"):
        run("both", fp8=True, precision="bf16")


@pytest.mark.slow
def test_a_split_that_fp8_cannot_serve_names_its_key(tmp_path):
    resize_model(write_inputs(tmp_path, rows=4) / "model", mlp_only_layers=[0, 1, 2], intermediate_size=48)
    ended = Cluster(
        2, write_config(tmp_path, tmp_path / "out", precision="fp8", tensor_parallel_size=2)
    ).wait()
    assert ended[0].status and "tensor_parallel_size: 2 cuts a weight's side to 24" in ended[0].output


def test_a_quantised_base_trains_in_fp8(inputs, tmp_path):
    lora = {"finetuning_type": "lora", "lora_target": "all,experts", "quantization_bit": 8}
    for precision in ("fp8", "bf16"):
        train(write_config(inputs, tmp_path / precision, precision=precision, **lora), [])
    in_fp8, plain = (log_of(tmp_path / each)[3]["loss"] for each in ("fp8", "bf16"))
    assert in_fp8 != plain and in_fp8 == pytest.approx(plain, rel=0.01)


def test_a_run_without_copies_says_so(inputs, tmp_path, capsys):
    train(write_config(inputs, tmp_path / "out", precision="fp8", recompute="mlp"), [])
    assert "quantises them at each use" in capsys.readouterr().out


@pytest.mark.parametrize("name", MODELS)
def test_the_convergence_benchmark_learns_alike_in_both(name):
    text = "".join(f"{n} times {n % 7} is {n * (n % 7)}.\n" for n in range(400))
    experiment = Experiment(*tokenized(text, text[:600], 32, 300), steps=30, samples=4)
    small = MODELS[name] | {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 1, "head_dim": 16}
    plain, in_fp8 = (experiment.run(small, on, 0, CPU)["held_out_loss"] for on in (False, True))
    assert in_fp8 != plain and in_fp8 == pytest.approx(plain, rel=0.01)
    assert plain < replace(experiment, steps=1).run(small, False, 0, CPU)["held_out_loss"] - 0.3
