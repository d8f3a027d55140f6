"""Adapters and checkpoints know the weights under them, and DPO and GRPO compare with the starting model."""

import json
import math
import shutil
import warnings
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from support.released import asking, change_copy, enter_copy, losses, merge, run
from tigon import TigonError
from tigon.checkpoint.hub import read_model_config
from tigon.config.load import read_config
from tigon.plan import what_if
from tigon.train import setup

DPO = "stage=dpo dataset=pairs.jsonl"
SHORT = "max_steps=2 lora_target=all,experts"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """`a` and `b` are trained on the base, and `ab` continues `b` on top of `a`."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        folder = enter_copy(tmp_path_factory.mktemp("trained") / "project", monkeypatch)
        run("a", f"{SHORT} additional_target=lm_head,input_layernorm")
        run("b", f"{SHORT} seed=1")
        run("ab", f"{SHORT} adapter_name_or_path=a,b")
        change_copy("base", "other")
    return folder.rename(folder.with_name("moved"))  # Every recorded absolute path is now gone.


@pytest.fixture(autouse=True)
def _in_a_copy(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "project"))


def logits(model, *overrides):
    with torch.no_grad():
        return asking(model, *overrides)._decoder()._model(torch.tensor([[5, 6, 7, 8]])).logits


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("method", ["lora", "freeze", "full"])
def test_a_run_resumes_on_a_copy_of_its_base_but_not_on_another(method, monkeypatch):
    expected = losses("out", f"finetuning_type={method}")
    resume = f"finetuning_type={method} resume_from_checkpoint=out/checkpoint-3 model_name_or_path="
    assert losses("same", resume + shutil.copytree("base", "copy")) == expected
    assert len(losses("asked", f"{resume}other allow_other_base=true")) == 6
    monkeypatch.setattr(setup, "TrainingStep", None)  # The refusal comes before any weights load.
    with pytest.raises(TigonError, match=r"base model's fingerprint was .* allow_other_base"):
        losses("refused", f"{resume}other")


@pytest.mark.parametrize(
    "use",
    [
        lambda *more: merge("other", "b", "merged", *more),
        lambda *more: run("out", " ".join([SHORT, "model_name_or_path=other adapter_name_or_path=b", *more])),
        lambda *more: run("out", " ".join([SHORT, DPO, "ref_model=other ref_model_adapters=b", *more])),
        lambda *more: logits("b", "model_name_or_path=other", *more).numel(),
    ],
    ids=["export", "train", "reference", "generate"],
)
def test_an_adapter_is_refused_on_another_base_unless_that_is_asked_for(use):
    with pytest.raises(TigonError, match=r"b was trained on .*base, and other has other weights"):
        use()
    assert use("allow_other_base=true")


def test_a_run_does_not_resume_without_the_scale_that_its_starting_adapter_gave():
    path = Path("b/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"lora_alpha": 4}))
    run("out", "adapter_name_or_path=b")
    with pytest.raises(TigonError, match="the adapter's scale was"):
        run("resumed", "lora_target=all,experts resume_from_checkpoint=out/checkpoint-3")


def test_an_adapter_is_not_merged_twice():
    merge("base", "b", "merged")
    with pytest.raises(TigonError, match="has other weights"):
        merge("merged", "b", "twice")


def test_the_base_is_found_from_a_folder_that_has_another_of_its_name(monkeypatch):
    run("out", SHORT)
    assert json.loads(Path("out/adapter_config.json").read_text())["base_model_name_or_path"] == str(
        Path("base").resolve()
    )
    expected = {name: logits(name, "model_name_or_path=base") for name in ("out", "b", "b/checkpoint-2")}
    change_copy("base", "elsewhere/base", ".self_attn.")
    monkeypatch.chdir("elsewhere")
    for name, values in expected.items():  # `out` is where it was written, and `b` has moved with its base.
        assert torch.equal(logits(f"../{name}"), values)


def test_export_merges_adapters_in_turn_as_peft_does():
    model = AutoModelForImageTextToText.from_pretrained("base", dtype=torch.float32)
    for adapter in "ab":
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*Unexpected keyword")
            model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload()
    merge("base", "a,b", "merged")
    ours = AutoModelForImageTextToText.from_pretrained("merged", dtype=torch.float32)
    assert_close(ours.state_dict(), model.state_dict())
    assert_close(logits("a,b"), logits("merged"))


def test_training_merges_all_adapters_but_the_last():
    merge("base", "a", "base-a")
    run("out", f"{SHORT} model_name_or_path=base-a adapter_name_or_path=b allow_other_base=true")
    assert_close(load_file("out/adapter_model.safetensors"), load_file("ab/adapter_model.safetensors"))


def test_an_adapter_brings_the_one_that_it_was_trained_on():
    merge("base", "a", "base-a")
    expected = merge("base", "a,ab", "named")
    for model in ("base", "base-a"):
        torch.testing.assert_close(merge(model, "ab", f"{model}-ab"), expected, rtol=0, atol=0)
    assert_close(logits("ab"), logits("named"))
    with pytest.raises(TigonError, match="Name a before it"):
        merge("base", "ab,a", "merged")
    with pytest.raises(TigonError, match=r"holds the adapter .*a, which this run"):
        run("a", f"{SHORT} adapter_name_or_path=ab overwrite_output_dir=true")
    shutil.move("a", "renamed")
    shutil.copytree("b", "a")
    with pytest.raises(TigonError, match=r"on top of the adapter .*a, which is gone or has changed"):
        merge("base", "ab", "merged")
    torch.testing.assert_close(merge("base", "renamed,ab", "merged"), expected, rtol=0, atol=0)


def test_an_adapter_of_a_merged_model_fits_the_parts_of_that_model():
    merge("base", "a", "base-a")
    run("c", f"{SHORT} model_name_or_path=base-a")
    torch.testing.assert_close(merge("base", "a,c", "parts"), merge("base-a", "c", "whole"), rtol=0, atol=0)
    with pytest.raises(TigonError, match="has other weights"):
        merge("base", "c", "merged")


def test_a_damaged_record_is_named():
    Path("b/tigon_base.json").write_text("{}")
    with pytest.raises(TigonError, match=r"tigon_base\.json is not as Tigon wrote it"):
        merge("base", "b", "merged")


@pytest.mark.parametrize(
    "start",
    [
        "a",
        "a bf16=true",
        "a precision=fp8",
        "a quantization_bit=4",
        "a,b",
        "ab",
        "a ref_model=a quantization_bit=8",
    ],
)
def test_dpo_on_an_adapter_starts_at_ln_2_and_resumes_with_that_reference(start, monkeypatch):
    monkeypatch.setattr("tigon.engine.reference.load_model", None)  # It would load a second copy of the base.
    expected = losses("out", f"{DPO} adapter_name_or_path={start}")
    assert expected[0] == pytest.approx(math.log(2)) and expected[-1] < 0.6
    resumed = losses("resumed", f"{DPO} adapter_name_or_path={start} resume_from_checkpoint=out/checkpoint-3")
    assert resumed == expected


def test_grpo_on_an_adapter_starts_without_kl():
    Path("reward.py").write_text("def compute_score(solution_str, **_):\n    return hash(solution_str) % 7\n")
    grpo = "stage=grpo reward_function=reward.py reward_workers=1 num_generations=4 max_new_tokens=4"
    first, second = run("out", f"{grpo} kl_loss_coef=0.1 max_steps=2 adapter_name_or_path=a")
    assert first["kl"] == pytest.approx(0, abs=1e-9) and second["kl"] > 1e-5


@pytest.mark.parametrize(
    ("adapters", "reference"),
    [
        ("a", ""),
        ("b", "ref_model=b"),
        ("b", "ref_model_adapters=b"),
        ("a,b", "ref_model=base ref_model_adapters=a,b"),
        ("a,b", "ref_model=a ref_model_adapters=b"),
        ("ab", "ref_model=ab"),
    ],
)
def test_a_reference_with_adapters_is_their_merged_model(adapters, reference):
    merge("base", adapters, "merged")
    dpo = f"{DPO} max_steps=3 adapter_name_or_path=a"
    assert losses("out", f"{dpo} {reference}") == pytest.approx(
        losses("whole", f"{dpo} ref_model=merged"), rel=1e-4
    )


def test_the_bare_model_can_be_the_reference_without_a_second_copy(monkeypatch):
    dpo = f"{DPO} max_steps=2 adapter_name_or_path=b"
    expected = losses("copied", f"{dpo} ref_model={shutil.copytree('base', 'copy')}")
    monkeypatch.setattr("tigon.engine.reference.load_model", None)
    assert losses("out", f"{dpo} ref_model=base") == pytest.approx(expected, rel=1e-5)
    assert expected[0] != pytest.approx(math.log(2))


def test_the_plan_counts_the_frozen_adapter_and_no_second_model():
    def reference_elements(*overrides):
        config, _ = read_config(Path("run.yaml"), ["output_dir=out", *DPO.split(), *overrides])
        meta_model = what_if._meta_model(config, read_model_config(Path("base")))
        return sum(each.elements for each in meta_model._parameter_groups if each.is_reference)

    def elements_in(file):
        return sum(tensor.numel() for tensor in load_file(file).values())

    assert reference_elements("adapter_name_or_path=a") == elements_in("a/adapter_model.safetensors")
    assert reference_elements("adapter_name_or_path=b", "ref_model=base") == 0
    assert reference_elements("ref_model=a") == elements_in("base/model.safetensors")


def test_dpo_does_not_resume_from_another_starting_adapter():
    run("out", f"{DPO} adapter_name_or_path=b")
    with pytest.raises(TigonError, match="reference model's fingerprint was"):
        run("next", f"{DPO} adapter_name_or_path=out resume_from_checkpoint=out/checkpoint-3")
