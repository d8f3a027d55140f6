"""Stock models that take Tigon's attention and experts from transformers' registries."""

import copy
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from support.accelerated import enable_checkpointing, loss_and_gradients
from support.bounds import assert_as_accurate, assert_matches, assert_tensors_match
from support.chats import IGNORED, chat, long_chats, mixed_chats
from support.devices import ONE_GPU_PATH
from support.families import FAMILIES, MOE, build, cast_weights, draw_weights
from support.hosts.layouts import cumulative_lengths, on, packed, padded, without
from support.reference import mixed_reference, run_stock, wide_baseline, wide_model, wide_reference
from support.trace import OperatorTrace
from tigon import TigonError
from tigon.hosts import registries
from tigon.versions import release_of

TAKES_OTHER_EXPERTS = release_of(transformers.__version__) >= (5, 7)
needs_experts = pytest.mark.skipif(not TAKES_OTHER_EXPERTS, reason="transformers refuses registered experts")
SIZES = {
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
}


def switched(model, device="cpu"):
    model.set_attn_implementation(registries.NAME)
    if model.config.model_type in MOE and TAKES_OTHER_EXPERTS:
        model.set_experts_implementation(registries.NAME)
    return model.to(device)


def other_model(model_type, attention="tigon", experts=None, **settings):
    config = AutoConfig.for_model(model_type, **SIZES | settings)
    chosen = {"attn_implementation": attention} | ({"experts_implementation": experts} if experts else {})
    return draw_weights(AutoModelForCausalLM.from_config(config, dtype=torch.float32, **chosen))


def flattened(chats, model):
    """Stock's loss knows no boundaries, so collators hide each sample's first label."""
    inputs = packed(chats, model)
    inputs["labels"][0, cumulative_lengths(chats)["cu_seq_lens_q"][:-1]] = IGNORED
    return inputs


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", FAMILIES)
def test_padded_rows_match_and_run_on_the_kernels(family, side, device):
    model = switched(build(family), device)
    with OperatorTrace() as trace:
        results = loss_and_gradients(model, padded(mixed_chats(family), side))
    assert_matches(*results, mixed_reference(family))
    assert trace.blocks["attention"] and not trace.named("scaled_dot_product")
    assert bool(trace.calls["tigon::experts_forward"]) == (family in MOE and TAKES_OTHER_EXPERTS)
    assert trace.calls["tigon::find_samples"] == 1


@pytest.mark.parametrize("marks", ["positions", "positions_with_a_cache", "lengths_too", "checkpointed"])
@pytest.mark.parametrize("family", ["llama", "qwen3_vl_moe"])
@ONE_GPU_PATH
def test_packed_samples_do_not_see_each_other(family, marks, device):
    chats, model = mixed_chats(family), build(family)
    inputs = flattened(chats, model) | {"use_cache": marks == "positions_with_a_cache"}
    if marks == "lengths_too":
        inputs |= cumulative_lengths(chats)
    if marks == "checkpointed":
        enable_checkpointing(model, reentrant=False)
    assert_matches(*loss_and_gradients(switched(model, device), inputs), mixed_reference(family))


@ONE_GPU_PATH
def test_a_block_diagonal_mask_separates_the_samples(device):
    chats, model = mixed_chats("llama"), build("llama")
    blocks = torch.block_diag(*(torch.ones(len(each), len(each)).tril() for each in chats)).bool()
    inputs = without(flattened(chats, model), "position_ids") | {"attention_mask": blocks[None, None]}
    assert_matches(*loss_and_gradients(switched(model, device), inputs), mixed_reference("llama"))


@needs_experts
@pytest.mark.parametrize("autocast", [False, True], ids=["bf16", "autocast"])
def test_low_precision_is_as_accurate_as_stock(autocast, device):
    family, dtype = "qwen3_moe", torch.bfloat16
    model = switched(cast_weights(wide_model(family, dtype), torch.float32 if autocast else dtype), device)
    with torch.autocast(device.type, dtype, enabled=autocast):
        loss = model(**on(device, padded(long_chats(family)))).loss
    loss.backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_as_accurate(loss, gradients, wide_baseline(family, dtype, autocast), wide_reference(family, dtype))


@pytest.mark.parametrize(
    ("family", "cache"), [("qwen3_vl_moe", None), ("qwen3_5_text", None), ("llama", "static")]
)
@ONE_GPU_PATH
def test_generation_gives_stocks_logits(family, cache, device):
    stock = build(family).eval().to(device)
    inputs = on(device, without(padded(mixed_chats(family)[:2], "left"), "labels"))
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "cache_implementation": cache,
        "disable_compile": True,
    }
    ours, theirs = (
        model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits
        for model in (switched(copy.deepcopy(stock), device), stock)
    )
    assert_tensors_match(dict(enumerate(ours)), dict(enumerate(theirs)))


@needs_experts
def test_a_family_that_accelerate_lacks_matches(device):
    settings, chats = {"num_local_experts": 4, "sliding_window": 64}, mixed_chats("llama")
    reference = run_stock(other_model("mixtral", "eager", "eager", **settings), chats)
    model = other_model("mixtral", experts="tigon", **settings).to(device)
    assert_matches(*loss_and_gradients(model, padded(chats)), reference)


@pytest.mark.parametrize(
    ("model_type", "settings", "call", "words"),
    [
        ("llama", {"attention_dropout": 0.1}, {}, "dropout"),
        ("llama", {"is_causal": False}, {}, "not causal"),
        ("llama", {}, {"attention_mask": torch.rand(1, 1, 20, 20)}, "no bias"),
        ("llama", {"head_dim": 12}, {}, "multiple of 8"),
        ("mistral", {"sliding_window": 8}, {}, "sliding window"),
        ("gemma2", {}, {}, "softcap"),
    ],
)
def test_attention_that_would_differ_is_refused(model_type, settings, call, words):
    with pytest.raises(TigonError, match=words):
        other_model(model_type, **settings)(chat(20).input_ids[None], **call)


@needs_experts
@pytest.mark.parametrize(
    ("model_type", "settings", "words"),
    [("mixtral", {"hidden_act": "gelu"}, "activates with GELU"), ("gpt_oss", {}, "has_bias=True")],
)
def test_experts_that_would_differ_are_refused(model_type, settings, words):
    model = other_model(model_type, "eager", "tigon", num_local_experts=4, **settings)
    with pytest.raises(TigonError, match=words):
        model(chat(20).input_ids[None])


def test_activation_registers_them_only_once_transformers_is_used():
    program = (
        "import sys; from tigon.hosts.activation import activate; activate();"
        "assert 'torch' not in sys.modules;"
        "from transformers import AttentionInterface; assert 'tigon' in AttentionInterface()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


def test_packed_rows_are_refused_where_linear_attention_would_join_them():
    model = switched(build("qwen3_5_text"), "cpu")
    with pytest.raises(TigonError, match="linear attention"):
        model(torch.ones(1, 8, dtype=torch.int64), position_ids=torch.arange(8)[None] % 4, use_cache=False)
