"""A run on quantised weights equals the run on their dequantised values."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from support.devices import ONE_GPU_PATH
from support.families import FAMILIES, build
from support.parallel.clusters import (
    WORDS,
    assert_same_run,
    log_of,
    resize_model,
    train_on,
    write_config,
    write_inputs,
)
from support.plans import MOE_30B, ask, best
from support.runs import tensors_in
from tigon import TigonError
from tigon.bench.quantized import measure
from tigon.bench.workloads import WORKLOADS, Turn
from tigon.checkpoint.hub import read_model_config
from tigon.checkpoint.load import load_model
from tigon.checkpoint.output_dir import STATE_FILE
from tigon.checkpoint.quantize import load_base
from tigon.checkpoint.reader import Checkpoint
from tigon.cli.export import export
from tigon.cli.generate import generate
from tigon.cli.train import train
from tigon.config.step_settings import Lora, StepSettings
from tigon.engine.step import TrainingStep
from tigon.models.batch import Sample, pack_samples
from tigon.models.quantized import as_operand, bits_of
from tigon.ops.library import kernels

CPU = torch.device("cpu")
LORA = {"finetuning_type": "lora", "lora_target": "all,experts", "per_device_train_batch_size": 4}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = write_inputs(tmp_path_factory.mktemp("inputs"), rows=16)
    resize_model(folder / "model", moe_intermediate_size=64, initializer_range=0.1)
    return folder


def dequantized(weight, bits):
    return kernels.dequantize(kernels.quantize(weight.detach(), bits), torch.float32).view(weight.shape)


def is_projection(name):
    return ".layers." in name and "_proj" in name


def copy_with(source, folder, change):
    """`change` edits the tensors in place."""
    shutil.copytree(source, folder)
    change(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def dequantized_model(inputs, folder, bits, keep="nothing"):
    model = load_model(Checkpoint(inputs / "model"), read_model_config(inputs / "model"), CPU)
    for name, weight in model.named_parameters():
        if is_projection(name) and keep not in name:
            weight.data = dequantized(weight, bits)
    views = Checkpoint(inputs / "model").stored_views(model.state_dict())
    return copy_with(
        inputs / "model", folder, lambda t: t.update({n: p.contiguous() for n, p in views.items()})
    )


def run(inputs, out, **settings):
    train(write_config(inputs, out, **LORA | settings))
    return out


@pytest.mark.slow
@ONE_GPU_PATH
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("bits", "memory"), [(4, "all"), (8, "none")])
def test_every_family_gives_the_same_gradients(tmp_path, device, family, bits, memory):
    model = build(family, wide=True)
    model.save_pretrained(tmp_path)
    packed = load_base(Checkpoint(tmp_path), read_model_config(tmp_path), device, bits, ())
    marked = {name for name, weight in packed.named_parameters() if bits_of(weight)}
    for name, weight in model.named_parameters():
        is_small = name.endswith(("in_proj_a.weight", "in_proj_b.weight")) or weight.shape[-1] % 64
        assert (name in marked) == (is_projection(name) and not is_small)
        weight.data = dequantized(weight, bits) if name in marked else weight.data
    ids = torch.arange(200) * 7 % 500
    batch = pack_samples([Sample(ids, ids)], model.config)
    settings = StepSettings(
        method=Lora(("all", "experts") if "moe" in family else ("all",)), deterministic=True
    )
    if memory == "all":
        settings = replace(settings, recompute="layer", offload="activations")

    def results(each):
        torch.manual_seed(0)
        step = TrainingStep(each, replace(settings, learning_rate=1e-2), device)
        return [step.run([batch]).loss for _ in range(4)], step.accumulate([batch]), step.gradients()

    was_deterministic = torch.are_deterministic_algorithms_enabled()
    try:
        torch.testing.assert_close(results(packed), results(model), rtol=0, atol=0)
    finally:
        torch.use_deterministic_algorithms(was_deterministic)
    assert all(p.untyped_storage().nbytes() <= 4 for p in packed.parameters() if bits_of(p))


@pytest.mark.parametrize(
    "settings",
    [
        {"additional_target": "o_proj", "lora_target": "q_proj"},
        {
            "stage": "grpo",
            "reward_function": "format",
            "max_new_tokens": 4,
            "kl_loss_coef": 0.1,
            "entropy_coeff": 0.1,
        },
    ],
    ids=["whole modules", "grpo"],
)
def test_a_run_equals_the_run_on_the_dequantized_model(inputs, tmp_path, settings, capsys):
    model = dequantized_model(inputs, tmp_path / "model", 4, settings.get("additional_target", "nothing"))
    packed = run(inputs, tmp_path / "packed", quantization_bit=4, quantization_method="bnb", **settings)
    assert "frozen parameters are held in 4 bits" in capsys.readouterr().out
    plain = run(inputs, tmp_path / "plain", model_name_or_path=model, **settings)
    assert_same_run(packed, plain)
    for out in (packed, plain):
        generate(
            str(out),
            [f"dataset={inputs / 'rows.json'}", "max_new_tokens=6", "use_cpu=true"],
            output=out / "a",
        )
    assert (packed / "a").read_text() == (plain / "a").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(
    "key", ["expert_parallel_size", "data_shard_size", "pipeline_parallel_size", "context_parallel_size"]
)
def test_two_processes_give_the_run_of_one(inputs, tmp_path, key):
    settings = LORA | {"quantization_bit": 8, "per_device_train_batch_size": 2, "global_batch_size": 4}
    layout = {"expert_parallel_size": 1, key: 2}
    train_on(2, write_config(inputs, tmp_path / "two", **settings | layout))
    assert_same_run(tmp_path / "two", run(inputs, tmp_path / "one", **settings))


def test_a_run_resumes_only_with_its_own_bits(inputs, tmp_path):
    whole = run(inputs, tmp_path / "whole", quantization_bit=4, save_steps=2)
    start = {"resume_from_checkpoint": whole / "checkpoint-2"}
    assert log_of(run(inputs, tmp_path / "resumed", quantization_bit=4, **start)) == log_of(whole)
    with pytest.raises(TigonError, match="quantization_bit was 4 and is now null"):
        run(inputs, tmp_path / "other", **start)


def test_a_checkpoint_from_before_the_key_existed_has_no_bits(inputs, tmp_path):
    checkpoint = run(inputs, tmp_path / "old", save_steps=2) / "checkpoint-2"
    state = json.loads((path := checkpoint / STATE_FILE).read_text())
    del state["settings"]["quantization_bit"]
    path.write_text(json.dumps(state))
    assert log_of(run(inputs, tmp_path / "same", resume_from_checkpoint=checkpoint)) == log_of(
        tmp_path / "old"
    )
    with pytest.raises(TigonError, match="quantization_bit was null and is now 4"):
        run(inputs, tmp_path / "other", resume_from_checkpoint=checkpoint, quantization_bit=4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization_bit": 3}, "must be 4 or 8"),
        ({"finetuning_type": "full"}, "Set finetuning_type: lora"),
        ({"use_dora": True}, "without DoRA"),
        ({"quantization_method": "hqq"}, "not supported"),
        ({"quantization_type": "fp4"}, "other than NF4"),
        ({"additional_target": "layers"}, "no frozen projection"),
    ],
    ids=str,
)
def test_what_cannot_work_is_refused(inputs, tmp_path, settings, message):
    with pytest.raises(TigonError, match=message):
        run(inputs, tmp_path / "out", **{"quantization_bit": 4} | settings)


def test_an_adapter_that_would_read_the_weights_itself_is_refused(inputs, tmp_path):
    dora = run(inputs, tmp_path / "dora", use_dora=True, lora_target="q_proj", max_steps=1)
    with pytest.raises(TigonError, match="is not fused"):
        run(inputs, tmp_path / "out", adapter_name_or_path=dora, quantization_bit=8)
    with pytest.raises(TigonError, match="is not fused"):
        generate(str(dora), ["quantization_bit=8", "use_cpu=true"], prompt=WORDS)


def test_a_square_expert_weight_takes_its_layout_from_the_other(tmp_path):
    """Only gate_up_proj has a multiple of 64 inputs here, and its shape does not show the layout."""
    model, name = build("qwen3_vl_moe", moe_intermediate_size=32), "model.language_model.layers.0.mlp.experts"
    model.config.save_pretrained(tmp_path)
    stored = {key: w.mT.contiguous() if ".experts." in key else w for key, w in model.state_dict().items()}
    save_file(stored, tmp_path / "model.safetensors", {"format": "pt"})
    loaded = load_base(Checkpoint(tmp_path), read_model_config(tmp_path), CPU, 8, ["gate_up_proj"])
    ours, theirs = (each.get_submodule(name) for each in (loaded, model))
    assert torch.equal(as_operand(ours.gate_up_proj), kernels.quantize(theirs.gate_up_proj.detach(), 8))
    assert torch.equal(ours.down_proj, theirs.down_proj)


def to_fp8(source, folder, block=(32, 48)):
    """Writes a block-scaled FP8 copy of a model, and returns its dequantised weights."""
    values = {}

    def change(tensors):
        for name in filter(is_projection, list(tensors)):
            weight = tensors[name]
            rows, columns = (
                torch.arange(size) // side for size, side in zip(weight.shape[-2:], block, strict=True)
            )
            scales = (1 + torch.rand(*weight.shape[:-2], rows[-1] + 1, columns[-1] + 1)) / 500
            each = scales[..., rows[:, None], columns]
            tensors[name], tensors[f"{name}_scale_inv"] = (weight / each).to(torch.float8_e4m3fn), scales
            values[name] = (tensors[name].float() * each).bfloat16()

    copy_with(source, folder, change)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    (folder / "config.json").write_text(json.dumps(config))
    return values


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_vl_moe"])
def test_an_fp8_checkpoint_loads_in_each_layout_of_experts(write_release, tmp_path, family):
    source, _ = write_release(family, expert_width=64, dtype=torch.bfloat16)
    values = to_fp8(source, fp8 := tmp_path / "fp8")
    plain = copy_with(source, tmp_path / "plain", lambda tensors: tensors.update(values))
    models = (load_model(Checkpoint(each), read_model_config(each), CPU) for each in (fp8, plain))
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


@pytest.mark.skipif(torch.cuda.is_available(), reason="transformers expands FP8 only where there is no GPU")
def test_an_fp8_checkpoint_holds_what_transformers_reads(tmp_path):
    build("qwen3_moe", wide=True).bfloat16().save_pretrained(tmp_path / "plain")
    to_fp8(tmp_path / "plain", fp8 := tmp_path / "fp8", (32, 64))
    theirs = AutoModelForCausalLM.from_pretrained(fp8, dtype=torch.bfloat16)
    ours = load_model(Checkpoint(fp8), read_model_config(fp8), CPU)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


def test_an_fp8_checkpoint_trains_and_exports_as_bf16(inputs, tmp_path):
    values = to_fp8(inputs / "model", fp8 := tmp_path / "fp8")
    plain = copy_with(inputs / "model", tmp_path / "plain", lambda tensors: tensors.update(values))
    for model in (fp8, plain):
        out = run(
            inputs,
            model.with_suffix(".out").with_name(f"{model.name}-out"),
            model_name_or_path=model,
            quantization_bit=8,
        )
        (config := tmp_path / "export.yaml").write_text(
            f"model_name_or_path: {model}\nadapter_name_or_path: {out}"
        )
        export(config, [f"export_dir={model}-merged"])
    assert_same_run(tmp_path / "fp8-out", tmp_path / "plain-out")
    torch.testing.assert_close(tensors_in(tmp_path / "fp8-merged"), tensors_in(tmp_path / "plain-merged"))
    assert "quantization_config" not in (tmp_path / "fp8-merged/config.json").read_text()


def test_fp8_weights_without_their_scales_are_refused(inputs, tmp_path):
    name = next(iter(to_fp8(inputs / "model", tmp_path / "fp8")))
    copy_with(tmp_path / "fp8", tmp_path / "cut", lambda tensors: tensors.pop(f"{name}_scale_inv"))
    with pytest.raises(TigonError, match=f"stores {name} as FP8, without a scale"):
        Checkpoint(tmp_path / "cut")


@pytest.mark.slow
def test_the_planner_fits_the_30b_on_a_small_card_only_when_it_is_quantised():
    keys = {"finetuning_type": "lora", "per_device_train_batch_size": 1}
    plain, eight, four = (best(MOE_30B, gpu="l40s", quantization_bit=bits, **keys) for bits in (None, 8, 4))
    assert not plain.fits and eight.fits and four.fits
    assert "quantization_bit: 4" in ask(MOE_30B, gpu="rtx-4090", **keys).remedies
    packed = 48 * (128 * 3 * 768 * 2048 + 2 * 2048 * (4096 + 512))
    assert plain.bytes["weights"] - four.bytes["weights"] == pytest.approx(packed * (16 - 4.25) / 8)
    with pytest.raises(TigonError, match="its weights are quantised"):
        best(MOE_30B, 2, quantization_bit=4, tensor_parallel_size=2, **keys)


def test_the_benchmark_runs_on_a_small_model(inputs):
    architecture = json.loads((inputs / "model/config.json").read_text())
    workload = replace(WORKLOADS["moe-lora"], architecture=architecture, micro_batch=((Turn((2, 2), 3, 9),),))
    plain, packed = (measure(workload, bits, CPU)["loss"] for bits in (None, 8))
    assert packed != plain and packed == pytest.approx(plain, rel=0.02)
