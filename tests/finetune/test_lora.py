"""`finetuning_type: lora` and `freeze`, and `tigon export`."""

import json
import re

import peft
import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from support.accelerated import pack
from support.adapted import stir, with_lora
from support.bounds import assert_matches, assert_tensors_match
from support.chats import mixed_chats
from support.devices import ONE_GPU_PATH
from support.families import build
from support.reference import run_stock
from tigon.cli.export import export
from tigon.config.step_settings import LastLayers, Lora, StepSettings
from tigon.engine.step import TrainingStep
from tigon.errors import TigonError
from tigon.finetune.lora import add_adapters
from tigon.finetune.param_groups import untrained_component_notes
from tigon.train import setup

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
CPU = torch.device("cpu")
UNFROZEN = {"freeze_vision_tower": False, "freeze_multi_modal_projector": False}


def make_step(family, method, device=CPU, **settings):
    torch.manual_seed(0)
    return TrainingStep(build(family), StepSettings(method, **{"precision": "fp32"} | settings), device)


def trained(step):
    return {name: p for name, p in step.model.named_parameters() if p.requires_grad}


def adapted_kinds(step):
    return {re.sub(r"^.*\.\d+\.|^model\.|\.lora_.*", "", name) for name in trained(step)}


ATTENTION = {f"self_attn.{letter}_proj" for letter in "qkvo"}
TOWER = {"attn.qkv", "attn.proj", "mlp.linear_fc1", "mlp.linear_fc2", "linear_fc1", "linear_fc2"}


@pytest.mark.parametrize(
    ("targets", "settings", "kinds"),
    [
        (("all",), {}, ATTENTION),
        (("all",), {"freeze_multi_modal_projector": False}, ATTENTION),
        (("all",), {"freeze_vision_tower": False, "freeze_language_model": True}, TOWER),
        (("all",), UNFROZEN, ATTENTION | TOWER | {"visual.merger.linear_fc1", "visual.merger.linear_fc2"}),
        (("all", "experts"), {}, ATTENTION | {"mlp.experts", "mlp.experts.base_layer"}),
        (("lm_head", "layers.1.self_attn.q_proj"), {}, {"lm_head", "self_attn.q_proj"}),
    ],
)
def test_targets_follow_llamafactory(targets, settings, kinds):
    step = make_step("qwen3_vl_moe", Lora(targets), **settings)
    assert adapted_kinds(step) == kinds
    assert any("experts have no adapters" in note for note in step.adapters.notes) == (
        "experts" not in targets
    )


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (Lora(("q_prj",)), "lora_target: q_prj is not in this model. Choose from .*q_proj"),
        (Lora(("qkv",)), "lora_target: qkv is only in parts that the freeze_"),
        (Lora(("experts",), dora=True), "use_dora cannot adapt routed experts"),
        (Lora(whole_modules=("head",)), "additional_target: there is no head. Choose from .*lm_head"),
        (Lora(whole_modules=("mlp",)), "additional_target: .*mlp holds other modules"),
        (Lora(("embed_tokens",)), "Put it in additional_target"),
        (LastLayers(extra_modules=("merger",)), "is in the frozen projector"),
        (LastLayers(modules=("attention",)), "freeze_trainable_modules: there is no attention"),
        (LastLayers(extra_modules=("wte",)), "freeze_extra_modules: there is no wte"),
    ],
)
def test_a_bad_target_is_named(method, message):
    with pytest.raises(TigonError, match=message):
        make_step("qwen3_vl_moe", method)


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_moe"])
@ONE_GPU_PATH
def test_the_usual_names_reach_the_experts_and_the_used_ones_move(family, device):
    step = make_step(family, Lora(("gate_proj", "up_proj", "down_proj"), rank=4), device, learning_rate=1e-2)
    layers, experts, width, inner = 4, 8, 64, 24
    count = layers * experts * 4 * ((width + 2 * inner) + (inner + width))
    assert sum(group.size for group in step.groups if group.trains) == count

    batch = pack([mixed_chats("llama")[0].keeping_labels(1)], step.model.config)
    step.accumulate([batch])
    used = {n: g.view(-1, experts).any(0) for n, g in step.gradients().items() if ".lora_B." in n}
    step.run([batch])
    for name, expected in used.items():
        assert expected.any() and torch.equal(trained(step)[name].view(-1, experts).any(0), expected)
    assert not all(mask.all() for mask in used.values())


@pytest.mark.slow
@pytest.mark.parametrize("recompute", ["none", "mlp", "products", "layer"])
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama"])
def test_gradients_match_peft(family, recompute, device):
    lora = Lora(("all", "down_proj", "up_proj", "lm_head"), rank=4, alpha=6, rank_stabilized=True)
    step = make_step(family, lora, device, recompute=recompute, **UNFROZEN)
    twin, chats = build(family), mixed_chats(family)
    add_adapters(twin, lora, StepSettings(**UNFROZEN))
    twin.load_state_dict(stir(step.model).state_dict())
    loss, _ = step.accumulate([pack(part, step.model.config) for part in (chats[:2], chats[2:])])
    assert_matches(loss, step.gradients(), run_stock(twin, chats))


@ONE_GPU_PATH
def test_dropout_reaches_the_experts_and_is_the_same_when_recomputed(device):
    def gradients(seed, recompute):
        step = make_step("qwen3_moe", Lora(("experts",), dropout=0.5), device, recompute=recompute)
        stir(step.model)
        torch.manual_seed(seed)
        step.accumulate([pack(mixed_chats("qwen3_moe"), step.model.config)])
        return step.gradients()

    expected = gradients(0, "none")
    for recompute in ("mlp", "products", "layer"):
        assert_tensors_match(gradients(0, recompute), expected)
    assert all(not torch.allclose(other, expected[name]) for name, other in gradients(1, "none").items())


def test_whole_modules_inside_the_blocks_send_their_gradients_to_the_buffers():
    step = make_step("qwen3_vl_moe", Lora(whole_modules=("input_layernorm", "q_norm", "gate", "norm1")))
    step.optimizer.absorb = lambda: None  # A replayed graph has nothing to absorb.
    step.accumulate([pack(mixed_chats("qwen3_vl_moe"), step.model.config)])
    assert not step.report.skipped
    assert trained(step).keys() == step.gradients().keys()


def test_targeting_an_moe_models_dense_layers_leaves_the_experts_out():
    model = build("qwen3_moe", mlp_only_layers=[1])
    add_adapters(model, Lora(), StepSettings())
    names = [name for name, _ in model.named_parameters() if ".lora_" in name]
    assert any("layers.1.mlp.gate_proj" in name for name in names) and not any("experts" in n for n in names)


def test_freeze_trains_an_unfrozen_projector_and_names_an_untrained_tower():
    step = make_step("qwen3_vl", LastLayers(), **UNFROZEN)
    assert {name.split(".")[2] for name in trained(step) if ".visual." in name} == {"merger"}
    assert [note.split(" is ")[0] for note in untrained_component_notes(step.groups)] == ["the vision tower"]


def test_lora_plus_gives_b_its_own_rate():
    groups = make_step("llama", Lora(b_rate_factor=16), learning_rate=1e-3).groups
    rates = {"lora_B" in name: g.learning_rate for g in groups if g.trains for name in g.parameters}
    assert rates == {False: 1e-3, True: 16e-3}


@pytest.mark.parametrize(
    ("method", "pattern"),
    [
        (LastLayers(), r".*layers\.[23]\..*"),
        (LastLayers(-1, ("mlp",)), r".*layers\.0\.mlp\..*"),
        (LastLayers(9, ("self_attn",), ("lm_head",)), r".*\.self_attn\..*|lm_head.*"),
    ],
)
@ONE_GPU_PATH
def test_freeze_trains_the_chosen_layers(method, pattern, device):
    step, chats = make_step("qwen3_vl_moe", method, device), mixed_chats("qwen3_vl_moe")
    step.accumulate([pack(chats, step.model.config)])
    everything = run_stock(build("qwen3_vl_moe"), chats).gradients
    assert_tensors_match(step.gradients(), {n: g for n, g in everything.items() if re.fullmatch(pattern, n)})


@pytest.fixture
def tune(shared, write_release, tigon_train, tmp_path, monkeypatch):
    """Trains an adapter in tmp_path/"out"; returns the base's folder and the model as it was trained."""
    rows = [{"instruction": "Count", "output": "1 2 3 " * count} for count in range(1, 4)]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    steps = []
    monkeypatch.setattr(
        setup,
        "TrainingStep",
        lambda *given, **named: steps.append(TrainingStep(*given, **named)) or steps[-1],
    )

    def tune(model_type, tied=False, **settings):
        folder, _ = write_release(model_type, tied=tied, tokenizer=shared / "models/Qwen3-VL-tokenizer")
        job = {
            "finetuning_type": "lora",
            "dataset": tmp_path / "rows.json",
            "max_steps": 3,
            "learning_rate": 1e-2,
        }
        log = tigon_train(model_name_or_path=folder, **job | settings)
        assert log[-1]["loss"] < log[0]["loss"]
        return folder, steps[-1].model

    return tune


@pytest.fixture
def merge(tmp_path):
    def merge(*overrides):
        settings = {"model_name_or_path": "release", "adapter_name_or_path": "out", "export_dir": "merged"}
        (tmp_path / "export.yaml").write_text(
            yaml.safe_dump({k: str(tmp_path / v) for k, v in settings.items()})
        )
        export(tmp_path / "export.yaml", list(overrides))
        return tmp_path / "merged"

    return merge


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3_vl_moe", {"lora_target": "all,experts", "lora_dropout": 0.1, "freeze_vision_tower": False}),
        ("qwen3_moe", {"lora_target": "q_proj,gate_proj,up_proj,down_proj", "use_rslora": True}),
        ("qwen3_moe", {"lora_target": "down_proj"}),
        ("qwen3_vl", {"tied": True, "lora_target": "v_proj,lm_head", "lora_alpha": 5.5}),
        ("llama", {"tied": True, "additional_target": "embed_tokens,norm"}),
        ("qwen3", {"use_dora": True}),
    ],
    ids=["stacked_experts", "separate_experts", "one_expert_weight", "tied_head", "whole_modules", "dora"],
)
def test_the_engine_pefts_reload_and_the_merged_model_agree(tune, merge, tmp_path, model_type, settings):
    folder, ours = tune(model_type, **settings)
    auto_class = AutoModelForImageTextToText if "vl" in model_type else AutoModelForCausalLM
    inputs = {"input_ids": torch.tensor([[5, 6, 7, 8, 9]])}
    if "vl" in model_type:
        inputs["input_ids"][0, 1] = ours.config.image_token_id
        inputs |= {"pixel_values": torch.randn(4, 1536), "image_grid_thw": torch.tensor([[1, 2, 2]])}
        inputs["mm_token_type_ids"] = torch.tensor([[0, 1, 0, 0, 0]])

    def logits(model):
        return {"logits": model.eval()(**inputs).logits.detach()}

    base = auto_class.from_pretrained(folder)
    assert not torch.allclose(logits(base)["logits"], logits(ours)["logits"], atol=0.05)
    reloaded = peft.PeftModel.from_pretrained(base, tmp_path / "out")
    assert_tensors_match(logits(reloaded), logits(ours))
    merged = merge("export_size=0.02")
    assert_tensors_match(logits(auto_class.from_pretrained(merged)), logits(ours))

    stored = {n: t.shape for file in merged.glob("*.safetensors") for n, t in load_file(file).items()}
    source = {name: tensor.shape for name, tensor in load_file(folder / "model.safetensors").items()}
    assert stored == source | ({"lm_head.weight": (151_936, 64)} if settings.get("tied") else {})
    assert (tmp_path / "out/tokenizer_config.json").exists() and not (tmp_path / "out/config.json").exists()


def test_export_takes_a_trained_embedding_that_peft_stored_whole(write_release, merge, tmp_path):
    _, model = write_release("llama")
    adapted = with_lora(model, target_modules=["embed_tokens", "q_proj"]).eval()
    model.model.embed_tokens.base_layer.weight.data += 0.1
    adapted.save_pretrained(tmp_path / "out", save_embedding_layers=True)
    ids = torch.tensor([[5, 6, 7]])
    merged = AutoModelForCausalLM.from_pretrained(merge())
    assert_tensors_match({"logits": merged(ids).logits}, {"logits": adapted(ids).logits})


def test_experts_factors_in_the_older_layout_are_refused_although_they_fit(write_release, merge, tmp_path):
    _, model = write_release("qwen3_moe", expert_width=64)
    adapted = with_lora(model, target_modules=[], target_parameters=["mlp.experts.down_proj"])
    adapted.peft_config["default"].peft_version = "0.18.1"
    adapted.save_pretrained(tmp_path / "out")
    with pytest.raises(TigonError, match=r"was saved by PEFT 0\.18\.1, .*merge_and_unload"):
        merge()


def test_export_refuses_what_it_would_get_wrong(tune, merge, tmp_path):
    tune("llama")
    path = tmp_path / "out/adapter_model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    name = next(name for name in tensors if "layers.1." in name)
    for changed, message in (
        ({n: t for n, t in tensors.items() if n != name}, "does not fit this model .*missing"),
        (tensors | {name: torch.zeros(3, 3)}, "does not fit this model .*size mismatch"),
        (tensors | {name.replace("layers.1.", "layers.9."): torch.zeros(3)}, "which has no .*layers.9"),
    ):
        save_file(changed, path)
        with pytest.raises(TigonError, match=message):
            merge()
    config = json.loads((tmp_path / "out/adapter_config.json").read_text())
    for change in ({"init_lora_weights": "pissa"}, {"layer_replication": [[0, 2], [1, 2]]}, {}):
        (tmp_path / "out/adapter_config.json").write_text(json.dumps(config | change))
        with pytest.raises(TigonError, match="changes the model under it" if change else "does not fit"):
            merge()
    path.write_bytes(b"cut short")
    with pytest.raises(TigonError, match="is damaged"):
        merge()
    with pytest.raises(TigonError, match="is the adapter itself"):
        merge(f"export_dir={tmp_path / 'out'}", "overwrite_output_dir=true")
    path.unlink()
    with pytest.raises(TigonError, match=r"has no adapter_model\.safetensors"):
        merge()
    assert not (tmp_path / "merged").exists()
