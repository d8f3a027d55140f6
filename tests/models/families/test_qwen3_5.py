"""What only Qwen3.5 has: two states that must reset, a second kind of cache, and text models cut from it."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

import tigon
from support.accelerated import accelerated, loss_and_gradients
from support.bounds import assert_matches, assert_tensors_match
from support.chats import chat, mixed_chats
from support.devices import ONE_GPU_PATH
from support.families import HYBRID, build, make_config
from support.hosts.layouts import LAYOUTS, on, packed, padded, without
from support.reference import run_stock
from tigon.models.families import checked_spec

PACKS = ["numbered_mask", "restarting_positions", "cumulative_lengths"]


def chats_of(*lengths):
    return [chat(length, seed=seed) for seed, length in enumerate(lengths)]


@pytest.mark.parametrize("family", HYBRID)
def test_lengths_around_a_chunk_match_separate_samples(family, device):
    model, chats = build(family), chats_of(1, 63, 64, 65, 130)
    reference, inputs = run_stock(model, chats), packed(chats, model)
    assert_matches(*loss_and_gradients(accelerated(model, device), inputs), reference)


@pytest.mark.parametrize("layout", PACKS)
def test_both_states_reset_however_the_boundary_is_given(layout, device):
    model, chats = build("qwen3_5_text"), chats_of(1, 2, 63, 65, 7, 3)
    reference, inputs = run_stock(model, chats), on(device, LAYOUTS[layout](chats, model))
    assert_matches(*loss_and_gradients(accelerated(model, device), inputs), reference)

    fifth = slice(131, 138)
    labels = torch.full_like(inputs["labels"], -100)
    labels[0, fifth] = inputs["labels"][0, fifth]
    embeds = model.get_input_embeddings()(inputs["input_ids"]).detach().requires_grad_()
    model(**without(inputs, "input_ids", "labels"), inputs_embeds=embeds, labels=labels).loss.backward()
    assert embeds.grad.any(-1).nonzero().tolist() == [[0, place] for place in range(131, 137)]


def test_the_report_names_what_runs_the_delta_rule():
    report = str(tigon.accelerate(build("qwen3_5")))
    assert "CPU kernels" in report and "gated delta rule" in report and "skipped" not in report


@pytest.mark.parametrize("prompt", [1, 2, 16, 70])
@ONE_GPU_PATH
def test_a_cache_continues_a_prompt(prompt, device):
    model, whole = build("qwen3_5_text").eval(), chat(prompt + 5)
    expected, ids = run_stock(model, [whole]).logits[0][prompt:], whole.input_ids[None].to(device)
    with torch.no_grad():
        cache = accelerated(model, device)(input_ids=ids[:, :prompt], use_cache=True).past_key_values
        logits = model(input_ids=ids[:, prompt:], past_key_values=cache, use_cache=True).logits[0]
    assert_tensors_match({"logits": logits}, {"logits": expected})


def test_a_row_of_only_padding_does_not_disturb_the_cached_states_of_others():
    model, inputs = accelerated(build("qwen3_5_text")).eval(), without(padded(chats_of(5, 5, 5)), "labels")
    whole = model(**inputs).past_key_values.layers[0]
    inputs["attention_mask"][1] = 0
    gapped = model(**inputs).past_key_values.layers[0]
    for kind in ("conv_states", "recurrent_states"):
        expected = getattr(whole, kind)[0] * torch.tensor([1, 0, 1]).view(
            3, *[1] * (getattr(whole, kind)[0].dim() - 1)
        )
        torch.testing.assert_close(getattr(gapped, kind)[0], expected)


def test_the_text_model_of_a_multimodal_checkpoint_matches(tmp_path):
    build("qwen3_5_moe").save_pretrained(tmp_path)
    model, chats = AutoModelForCausalLM.from_pretrained(tmp_path).train(), mixed_chats("qwen3_5_moe_text")
    reference = run_stock(model, chats)
    assert_matches(*loss_and_gradients(accelerated(model), padded(chats)), reference)


def test_a_wrapped_shared_expert_is_called_as_it_is():
    model, chats = build("qwen3_5_moe_text"), mixed_chats("qwen3_5_moe_text")
    model.model.layers[0].mlp.shared_expert.down_proj.register_forward_hook(lambda _, __, y: y + 1)
    reference = run_stock(model, chats)
    assert_matches(*loss_and_gradients(accelerated(model), padded(chats)), reference)


@pytest.mark.parametrize(
    "part", ["linear_attn.conv1d", "linear_attn.norm", "self_attn.k_norm", "mlp.shared_expert"]
)
def test_a_hook_that_would_not_run_is_refused(part):
    model = build("qwen3_5_moe_text")
    model.model.layers[3 if "self" in part else 0].get_submodule(part).register_forward_hook(lambda *_: None)
    with pytest.raises(tigon.TigonError, match=f"{part.partition('.')[2]} has a hook"):
        accelerated(model)(**padded(chats_of(5)))


def test_accelerate_refuses_such_a_hook_at_once():
    model = build("qwen3_5_text")
    model.model.layers[3].self_attn.q_norm.register_forward_hook(lambda *_: None)
    with pytest.raises(tigon.TigonError, match="q_norm has a hook"):
        tigon.accelerate(model)


def test_whole_copies_of_the_norms_train_under_peft():
    def adapted():
        torch.manual_seed(0)
        config = LoraConfig(
            target_modules=["in_proj_z"], modules_to_save=["norm", "conv1d"], init_lora_weights=False
        )
        return get_peft_model(build("qwen3_5_text"), config)

    chats = mixed_chats("qwen3_5_text")
    assert_matches(*loss_and_gradients(accelerated(adapted()), padded(chats)), run_stock(adapted(), chats))


@pytest.mark.parametrize("name", ["27B", "35B-A3B", "122B-A10B", "397B-A17B"])
def test_the_published_configs_are_taken(shared, name):
    assert checked_spec(AutoConfig.from_pretrained(shared / f"models/Qwen3.5-{name}")).has_linear_attention


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_act": "gelu_pytorch_tanh"}, "hidden_act"),
        ({"linear_conv_kernel_dim": 5}, "linear_conv_kernel_dim = 5"),
        ({"output_gate_type": "sigmoid"}, "output_gate_type = sigmoid"),
        ({"attn_output_gate": False}, "attn_output_gate = False"),
        ({"linear_key_head_dim": 512}, "linear_key_head_dim is 512"),
        (
            {"rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.2}},
            "rotates 3 of a head's 16",
        ),
    ],
)
def test_a_config_that_the_kernels_cannot_compute_is_refused(settings, message):
    with pytest.raises(tigon.TigonError, match=message):
        checked_spec(make_config("qwen3_5_text", **settings))
