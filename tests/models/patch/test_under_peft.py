"""PEFT's LoRA layers inside the fused blocks, against PEFT on stock transformers."""

import peft
import pytest
import torch

import tigon
from support.accelerated import accelerated, enable_checkpointing, loss_and_gradients
from support.adapted import EXPERT_TARGETS, TEXT, VISION, everywhere, with_lora
from support.bounds import assert_as_accurate, assert_matches, assert_tensors_match
from support.chats import chat, long_chats, mixed_chats
from support.devices import ONE_GPU_PATH
from support.families import FAMILIES, build, cast_weights, round_weights
from support.hosts.layouts import on, padded, without
from support.reference import run_stock, stock_copy, wide_model
from support.trace import OperatorTrace

pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")


def assert_same_as_peft(model, family, device="cpu", prepare=lambda model: None):
    reference = run_stock(model, mixed_chats(family))
    prepare(accelerated(model, device))
    assert_matches(*loss_and_gradients(model, padded(mixed_chats(family))), reference)
    return reference


@pytest.mark.parametrize("peft_first", [True, False], ids=["peft_first", "tigon_first"])
@pytest.mark.parametrize("family", FAMILIES)
def test_adapters_everywhere_are_fused_and_match(family, peft_first, device):
    reference = run_stock(with_lora(build(family), **everywhere(family)), mixed_chats(family))
    model = with_lora(build(family) if peft_first else accelerated(build(family)), **everywhere(family))
    if peft_first:
        tigon.accelerate(model)
    with OperatorTrace() as trace:
        results = loss_and_gradients(model.to(device), padded(mixed_chats(family)))
    assert_matches(*results, reference)
    assert not trace.named("mm") and not trace.named("aten::linear")
    report = tigon.accelerate(model)
    assert "low-rank GEMMs" in report.replaced["LoRA"] and not report.skipped


@pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama"])
def test_bf16_is_as_accurate_as_peft(family, device):
    options = everywhere(family)
    if options["target_parameters"]:
        # Adapters that write to the residual would disturb the channels that fix the routing.
        options = {
            "target_modules": ["q_proj", "v_proj", "qkv", "lm_head"],
            "target_parameters": EXPERT_TARGETS[:1],
        }
    model = round_weights(with_lora(wide_model(family, torch.bfloat16), r=16, **options), torch.bfloat16)
    chats = long_chats(family)
    reference, baseline = run_stock(model, chats), run_stock(model, chats, dtype=torch.bfloat16)
    ours = accelerated(cast_weights(model, torch.bfloat16), device)
    assert_as_accurate(*loss_and_gradients(ours, padded(chats)), baseline, reference)


@pytest.mark.parametrize("reentrant", [None, True, False], ids=["plain", "reentrant", "non_reentrant"])
@pytest.mark.parametrize("trains", ["vision_lora", "deepstack", "all"])
def test_checkpointing_loses_no_gradient_of_the_tower(trains, reentrant):
    model = build("qwen3_vl")
    if trains == "vision_lora":
        model = with_lora(model, target_modules=VISION[:2])
    for name, parameter in model.named_parameters() if trains == "deepstack" else ():
        parameter.requires_grad_("deepstack" in name)

    def prepare(model):
        if reentrant is not None:
            enable_checkpointing(model, reentrant)

    reference = assert_same_as_peft(model, "qwen3_vl", prepare=prepare)
    assert len(reference.gradients) == sum(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.parametrize("reentrant", [True, False])
@ONE_GPU_PATH
def test_a_frozen_tower_saves_nothing_under_language_lora(reentrant, device):
    model = accelerated(with_lora(build("qwen3_vl"), target_modules=TEXT), device)
    enable_checkpointing(model, reentrant)
    model.enable_input_require_grads()
    saved, marks, tower = [], [], model.get_base_model().model.visual
    tower.register_forward_pre_hook(lambda *_: marks.append(len(saved)))
    tower.register_forward_hook(lambda *_: marks.append(len(saved)))
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        _, gradients = loss_and_gradients(model, padded(mixed_chats("qwen3_vl")))
    assert marks[0] == marks[1] < len(saved)
    assert len(gradients) == 2 * 4 * len(TEXT)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]},
    ],
    ids=["lora", "modules_to_save"],
)
@ONE_GPU_PATH
def test_an_adapted_head_trains_inside_the_fused_loss(options, tied, device):
    model = with_lora(build("llama", tied=tied), **options)
    with OperatorTrace() as trace:
        reference = assert_same_as_peft(model, "llama", device)
    assert any("lm_head" in name for name in reference.gradients)
    assert trace.calls["tigon::cross_entropy_forward"] == 1


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"target_modules": ["q_proj", "down_proj", "lm_head"], "use_dora": True}, "DoRA"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "neither a stock projection"),
        (
            {"target_modules": [], "target_parameters": ["mlp.gate.weight", *EXPERT_TARGETS]},
            "neither a stock projection",
        ),
    ],
    ids=["dora", "embedding", "router"],
)
def test_what_cannot_be_fused_is_called_and_reported(options, reason):
    family = "qwen3_moe" if "target_parameters" in options else "qwen3"
    model = with_lora(build(family), **options)
    assert_same_as_peft(model, family)
    skipped = tigon.accelerate(model).skipped
    assert skipped and all(reason in why for why in skipped.values())


def _second_adapter(model, active):
    torch.manual_seed(2)
    model.add_adapter("other", peft.LoraConfig(r=2, init_lora_weights=False, **everywhere("qwen3_vl_moe")))
    model.base_model.set_adapter(active)


SWITCHES = {
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "merged": lambda model: model.merge_adapter(),
    "merged_then_disabled": lambda model: (model.merge_adapter(), model.base_model.disable_adapter_layers()),
    "another": lambda model: _second_adapter(model, "other"),
    "two": lambda model: _second_adapter(model, ["default", "other"]),
}


@pytest.mark.parametrize("switch", SWITCHES)
def test_pefts_switches_keep_their_meaning(switch):
    model = with_lora(build("qwen3_vl_moe"), **everywhere("qwen3_vl_moe")).eval()
    stock, inputs = stock_copy(model), without(padded(mixed_chats("qwen3_vl_moe")[:1]), "labels")
    logits = []
    for twin in (accelerated(model), stock):
        SWITCHES[switch](twin)
        logits.append({"logits": twin(**inputs).logits})
    assert_tensors_match(*logits)


@pytest.mark.parametrize("reentrant", [True, False])
@ONE_GPU_PATH
def test_dropout_acts_only_in_training_and_survives_checkpointing(reentrant, device):
    model = accelerated(with_lora(build("llama"), lora_dropout=0.5, **everywhere("llama")), device)
    inputs = on(device, padded(mixed_chats("llama")))

    def seeded(seed):
        torch.manual_seed(seed)
        model.zero_grad()
        return loss_and_gradients(model, inputs)

    loss, gradients = seeded(0)
    assert loss != seeded(1)[0]
    enable_checkpointing(model, reentrant)
    assert_tensors_match(seeded(0)[1], gradients)
    assert model.eval()(**inputs).loss == model(**inputs).loss != loss


def test_generation_uses_the_adapters():
    model = with_lora(build("qwen3_moe"), **everywhere("qwen3_moe")).eval()
    options = {"input_ids": chat(9).input_ids[None], "max_new_tokens": 6, "do_sample": False}
    expected = stock_copy(model).generate(**options)
    assert torch.equal(accelerated(model).generate(**options), expected)
