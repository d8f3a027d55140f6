"""Any call to an accelerated model, and any change to it, gives stock's result or an error."""

import copy
from functools import wraps
from types import FunctionType, MethodType

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.loss.loss_utils import LOSS_MAPPING
from transformers.models.llama import modeling_llama

import tigon
from support.accelerated import accelerated, enable_checkpointing, pack
from support.bounds import assert_tensors_match, relative_error
from support.chats import chat, image
from support.families import HYBRID, MULTIMODAL, build
from support.hosts.layouts import one_row, padded, without
from support.reference import gradients_of, stock_copy
from support.trace import OperatorTrace
from tigon.errors import TigonError
from tigon.models import layers, moe, stacks, vision
from tigon.models.passes import PassContext, PassInputs, compute_loss
from tigon.models.patch.transformers_compat import CACHE, cache_class

IDS = torch.randint(1, 500, (2, 12), generator=torch.Generator().manual_seed(1))
COLUMNS = torch.arange(12).expand(2, 12)
ONES = torch.ones_like(IDS)
ORDERS = pytest.mark.parametrize("changed_first", [True, False], ids=["before", "after"])


def small(family, **settings):
    depth = {"layer_types": ["linear_attention", "full_attention"]} if family in HYBRID else {}
    tower = {"depth": 2, "deepstack_visual_indexes": [0]}
    return build(family, num_hidden_layers=2, vision=tower, **depth, **settings)


def text(model):
    return getattr(model.model, "language_model", model.model)


def part(model, path):
    """A path that begins with a number is within that text layer."""
    return (text(model).layers if path[:1].isdigit() else model).get_submodule(path)


def batch(model):
    media = [image(4, 6)] if model.config.model_type in MULTIMODAL else []
    return padded([chat(5, *media, 6), chat(7, seed=1)])


def loss_of(model):
    return model(**batch(model)).loss


def results(model, run):
    value = run(model)
    (value if value.dim() == 0 else value.log_softmax(-1)[..., 7].mean()).backward()
    return gradients_of(model) | {"result": value.detach()}


def assert_call_matches(family, run):
    model = small(family)
    expected = results(stock_copy(model), run)
    assert_tensors_match(results(accelerated(model), run), expected)


def changed_and_accelerated(model, change, changed_first):
    for step in (change, tigon.accelerate) if changed_first else (tigon.accelerate, change):
        step(model)
    return model


def assign(path, name, value):
    return lambda model: setattr(part(model, path), name, copy.deepcopy(value))


def configure(**settings):
    return lambda model: model.config.get_text_config().update(settings)


def hook(path, function):
    return lambda model: part(model, path).register_forward_hook(lambda _, __, output: function(output))


def wrap(path, function):
    def change(model):
        inner = (module := part(model, path)).forward
        module.forward = lambda *positional, **named: function(inner(*positional, **named))

    return change


def double_the_third_token(rows):
    rows = rows.clone()
    rows[:, 2] *= 2
    return rows


def steer_last_hidden_state(output):
    output.last_hidden_state = double_the_third_token(output.last_hidden_state)
    return output


def vision_rotary(model):
    return next(each for each in model.model.visual.children() if hasattr(each, "inv_freq"))


def rebuild_rotary(model):
    config = copy.deepcopy(text(model).config)
    config.rope_parameters["rope_theta"] = 50.0
    text(model).rotary_emb = type(text(model).rotary_emb)(config)


def replace_method(name, function):
    def change(model):
        method = getattr(type(model.model), name)
        replacement = lambda self, *given, **named: function(method(self, *given, **named))  # noqa: E731
        setattr(model.model, name, MethodType(replacement, model.model))

    return change


def layer_norm(path, name, size, **options):
    return lambda model: setattr(part(model, path), name, nn.LayerNorm(size, dtype=model.dtype, **options))


HONOURED = {
    "activation": ("llama", assign("1.mlp", "act_fn", nn.ReLU(inplace=True))),
    "fused activation": ("qwen3", assign("1.mlp", "act_fn", nn.GELU("tanh"))),
    "hooked activation": ("qwen3_5_text", hook("0.mlp.act_fn", double_the_third_token)),
    "experts' activation": ("qwen3_moe", assign("1.mlp.experts", "act_fn", nn.Tanh())),
    "shared expert's activation": ("qwen3_5_moe_text", assign("0.mlp.shared_expert", "act_fn", nn.Tanh())),
    "vision activation": ("qwen3_vl", assign("model.visual.blocks.0.mlp", "act_fn", nn.Tanh())),
    "merger's activation": ("qwen3_5", assign("model.visual.merger", "act_fn", nn.SiLU())),
    "inv_freq": ("llama", lambda model: text(model).rotary_emb.inv_freq.div_(4)),
    "inv_freq's data": ("qwen3_5_moe", lambda model: text(model).rotary_emb.inv_freq.data.mul_(0.9)),
    "vision inv_freq": ("qwen3_vl_moe", lambda model: vision_rotary(model).inv_freq.div_(4)),
    "rotary scale": ("qwen3", assign("model.rotary_emb", "attention_scaling", 1.3)),
    "rotary sections": ("qwen3_vl", assign("model.language_model.rotary_emb", "mrope_section", [6, 1, 1])),
    "new rotary embedding": ("llama", rebuild_rotary),
    "new multimodal rotary embedding": ("qwen3_5", rebuild_rotary),
    "hooked rotary embedding": ("qwen3", hook("model.rotary_emb", lambda pair: (pair[0], -pair[1]))),
    "position grid": ("qwen3_vl", assign("model.visual", "num_grid_per_side", 4)),
    "media positions": ("qwen3_vl", replace_method("get_rope_index", lambda pair: (2 * pair[0], pair[1]))),
    "eps": ("llama", assign("0.input_layernorm", "variance_epsilon", 0.5)),
    "eps of the keys alone": ("qwen3", assign("0.self_attn.k_norm", "variance_epsilon", 0.5)),
    "eps of the gated norm": ("qwen3_5_text", assign("0.linear_attn.norm", "variance_epsilon", 0.5)),
    "LayerNorm on queries": ("qwen3", layer_norm("0.self_attn", "q_norm", 16)),
    "LayerNorm without weights": ("llama", layer_norm("1", "input_layernorm", 64, elementwise_affine=False)),
    "scaling": ("qwen3_5_text", assign("1.self_attn", "scaling", 0.6)),
    "top_k": ("qwen3_vl_moe", assign("0.mlp.gate", "top_k", 3)),
    "norm_topk_prob": ("qwen3_moe", assign("0.mlp.gate", "norm_topk_prob", False)),
    "router's weights": ("qwen3_moe", hook("0.mlp.gate", lambda out: (out[0], 2 * out[1], out[2]))),
    "router's choices": ("qwen3_5_moe_text", hook("0.mlp.gate", lambda out: (*out[:2], 7 - out[2]))),
    "hooked experts": ("qwen3_moe", hook("0.mlp.experts", lambda output: output / 2)),
    "wrapped convolution": ("qwen3_vl", wrap("model.visual.patch_embed.proj", lambda output: output / 2)),
    "wrapped head": ("llama", wrap("lm_head", double_the_third_token)),
    "hooked text stack": ("llama", hook("model", steer_last_hidden_state)),
    "hooked inner stack": ("qwen3_vl", hook("model.language_model", steer_last_hidden_state)),
    **{
        f"one token in {path}": ("qwen3", hook(path, double_the_third_token))
        for path in (
            "0",
            "0.self_attn.v_proj",
            "0.self_attn.k_norm",
            "1.mlp.up_proj",
            "model.norm",
            "lm_head",
        )
    },
}


@ORDERS
@pytest.mark.parametrize("name", HONOURED)
def test_a_change_has_stocks_effect(name, changed_first):
    family, change = HONOURED[name]
    model = small(family)
    stock = stock_copy(model)
    unchanged = loss_of(stock)
    change(stock)
    expected = results(stock, loss_of)
    assert relative_error(expected["result"], unchanged) > 1e-6
    assert_tensors_match(results(changed_and_accelerated(model, change, changed_first), loss_of), expected)


@ORDERS
@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("llama", configure(hidden_act="gelu_pytorch_tanh")),
        ("llama", configure(rope_parameters={"rope_type": "default", "rope_theta": 50.0})),
        ("qwen3_vl", configure(num_hidden_layers=1, use_cache=False)),
    ],
    ids=["hidden_act", "rope_theta", "depth"],
)
def test_a_setting_that_stock_reads_only_when_it_builds_the_model_has_no_effect(
    family, change, changed_first
):
    model = small(family)
    change(stock := stock_copy(model))
    expected = results(stock, loss_of)
    assert_tensors_match(results(changed_and_accelerated(model, change, changed_first), loss_of), expected)


def add_bias(model):
    convolution = part(model, "0.linear_attn.conv1d")
    convolution.bias = nn.Parameter(torch.ones(convolution.out_channels))


def add_layer_argument(model):
    def add_mask(_, positional, named):
        return positional, named | {"attention_mask": None}

    part(model, "0").register_forward_pre_hook(add_mask, with_kwargs=True)


REFUSED = {
    "attention_dropout is 0.1": ("llama", assign("1.self_attn", "attention_dropout", 0.1)),
    "attention_dropout is 0.2": ("qwen3_vl", assign("model.visual.blocks.1.attn", "attention_dropout", 0.2)),
    "sliding_window is 4": ("qwen3", assign("1.self_attn", "sliding_window", 4)),
    "sliding_window = 4": ("qwen3_moe", configure(sliding_window=4)),
    "is_causal is False": ("qwen3_5_text", assign("1.self_attn", "is_causal", False)),
    "is_causal = False": ("llama", configure(is_causal=False)),
    "q_proj has 64 outputs": ("llama", configure(num_attention_heads=2)),
    "bias is a parameter": ("qwen3_5_text", add_bias),
    "activation is relu": ("qwen3_5_text", assign("0.linear_attn", "activation", "relu")),
    "0.5 in k_norm": ("qwen3_5_text", assign("1.self_attn.k_norm", "eps", 0.5)),
    "q_norm has a hook, a wrapper or another": ("qwen3_5_text", layer_norm("1.self_attn", "q_norm", 16)),
    "mlp has a forward pass of its own": ("llama", wrap("0.mlp", torch.tanh)),
    "attn has a forward pass of its own": ("qwen3_vl", wrap("model.visual.blocks.0.attn", torch.tanh)),
    "mlp is a Identity": ("llama", assign("0", "mlp", nn.Identity())),
    "max_norm is 0.5": ("llama", assign("model.embed_tokens", "max_norm", 0.5)),
    "passes attention_mask": ("llama", add_layer_argument),
    "halves of a head": ("llama", hook("model.rotary_emb", lambda pair: (pair[0].cumsum(-1), pair[1]))),
}


@ORDERS
@pytest.mark.parametrize("message", REFUSED)
def test_a_change_that_the_kernels_cannot_follow_is_named(message, changed_first):
    family, change = REFUSED[message]
    with pytest.raises(TigonError, match=message):
        loss_of(changed_and_accelerated(small(family), change, changed_first))


@pytest.mark.parametrize("name", ["LlamaRMSNorm", "LlamaMLP", "LlamaDecoderLayer", "LlamaRotaryEmbedding"])
def test_a_forward_pass_that_is_replaced_in_its_class_is_never_bypassed(name, monkeypatch):
    stock = stock_copy(model := small("llama"))
    accelerated(model)
    original = getattr(modeling_llama, name).forward

    def halved(*positional, **named):
        output = original(*positional, **named)
        return tuple(each / 2 for each in output) if isinstance(output, tuple) else output / 2

    monkeypatch.setattr(getattr(modeling_llama, name), "forward", halved)
    if name in ("LlamaMLP", "LlamaDecoderLayer"):
        with pytest.raises(TigonError, match="has a forward pass of its own"):
            loss_of(model)
    else:
        assert_tensors_match(results(model, loss_of), results(stock, loss_of))


def test_the_wrapper_of_the_hubs_kernels_package_is_stock(monkeypatch):
    package = {"__name__": "kernels.layer", "stock": modeling_llama.LlamaMLP.forward}
    wrapper = FunctionType((lambda self, x: stock(self, x)).__code__, package)  # noqa: F821
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", wraps(package["stock"])(wrapper))
    assert_call_matches("llama", loss_of)


def test_code_that_is_replaced_for_all_models_is_named(monkeypatch):
    model = accelerated(small("llama"))
    with monkeypatch.context() as patch:
        patch.setitem(
            AttentionInterface._global_mapping, "sdpa", lambda *a, **k: sdpa_attention_forward(*a, **k)
        )
        with pytest.raises(TigonError, match="has replaced the sdpa attention"):
            loss_of(model)
    with monkeypatch.context() as patch:
        patch.setattr(modeling_llama, "rotate_half", lambda x: x)
        with pytest.raises(TigonError, match="rotate_half has been replaced"):
            loss_of(model)
    with (
        nn.modules.module.register_module_forward_hook(lambda *_: None),
        pytest.raises(TigonError, match="hook on all modules"),
    ):
        loss_of(model)


def test_a_registered_loss_is_used_and_reported(monkeypatch):
    monkeypatch.setitem(LOSS_MAPPING, "ForCausalLM", lambda logits, **_: logits[0].square().mean())
    assert_call_matches("llama", loss_of)
    assert "loss function has been replaced" in tigon.accelerate(small("llama")).skipped["lm_head"]


def test_a_layer_of_another_kind_is_named():
    model = small("llama")
    text(model).layers[1] = nn.Identity()
    with pytest.raises(TigonError, match=r"Identity\.self_attn"):
        tigon.accelerate(model)


def test_a_new_layer_asks_for_accelerate_again():
    model, expected = accelerated(small("llama")), loss_of(small("llama"))
    text(model).layers[1] = part(small("llama"), "1")
    with pytest.raises(TigonError, match=r"accelerate\(model\) again"):
        loss_of(model)
    assert_tensors_match({"loss": loss_of(accelerated(model))}, {"loss": expected})


def test_each_row_may_name_its_own_adapter():
    model = get_peft_model(
        small("llama"), LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    ).eval()
    expected = model(input_ids=IDS, adapter_names=["__base__", "default"]).logits
    actual = accelerated(model)(input_ids=IDS, adapter_names=["__base__", "default"]).logits
    assert_tensors_match({"logits": actual}, {"logits": expected})


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_vl_moe"])
@pytest.mark.parametrize("asked_by", ["call", "config"])
def test_the_balance_loss_reads_its_settings_where_stock_does(family, asked_by):
    def run(model):
        model.router_aux_loss_coef = 0.3
        configure(router_aux_loss_coef=0.7, output_router_logits=asked_by == "config")(model)
        return model(IDS, labels=IDS, **({"output_router_logits": True} if asked_by == "call" else {})).loss

    assert_call_matches(family, run)


def test_a_balance_loss_over_another_number_of_choices_is_refused():
    model = accelerated(small("qwen3_moe"))
    part(model, "0.mlp.gate").top_k = 3
    with pytest.raises(TigonError, match="num_experts_per_tok = 2"):
        model(IDS, labels=IDS, output_router_logits=True)


def through_returned_cache(model):
    return model(IDS[:, 6:], past_key_values=model(IDS[:, :6], use_cache=True)[CACHE]).logits


def through_given_cache(model):
    cache = cache_class(model)(config=model.config.get_text_config())
    model(IDS[:, :6], past_key_values=cache)
    return model(IDS[:, 6:], past_key_values=cache).logits


@pytest.mark.parametrize("run", [through_returned_cache, through_given_cache])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_vl"])
def test_gradients_flow_back_through_a_cache(family, run):
    assert_call_matches(family, run)


def test_gradients_flow_back_through_the_keys_of_gated_attention():
    model = build("qwen3_5_text", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])

    def run(model):
        return model(IDS, use_cache=True)[CACHE].layers[1].keys

    expected = results(stock_copy(model), run)
    reached = {name: each for name, each in results(accelerated(model), run).items() if each.any()}
    assert_tensors_match(reached, expected)


def test_a_recurrent_cache_continues_in_training_and_refuses_a_gradient():
    expected = through_returned_cache(stock_copy(model := small("qwen3_5_text")))
    logits = through_returned_cache(accelerated(model))
    assert_tensors_match({"logits": logits}, {"logits": expected})
    # transformers overwrites the states in place, so autograd may object before Tigon does.
    with pytest.raises((TigonError, RuntimeError), match=r"recurrent state|inplace operation"):
        logits.sum().backward()
    states = model(IDS, use_cache=True)[CACHE].layers[0].recurrent_states[0]
    with pytest.raises(TigonError, match="recurrent state"):
        states.sum().backward()


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "use_cache=True"), ({"position_ids": COLUMNS % 6, "use_cache": True}, "packed")],
)
def test_a_cache_that_was_not_filled_cannot_be_used(options, message):
    model = accelerated(small("llama"))
    with pytest.raises(TigonError, match=message):
        model(IDS, past_key_values=model(IDS, **options)[CACHE])


def test_there_is_no_cache_where_stock_returns_none():
    model = accelerated(small("llama"))
    assert getattr(model(IDS, use_cache=False), CACHE) is None
    enable_checkpointing(model, reentrant=False)
    assert getattr(model(IDS, use_cache=True), CACHE) is None


POSITIONS = {
    "repeated": COLUMNS // 2,
    "gapped": COLUMNS + 50 * (COLUMNS > 5),
    "stepping back": COLUMNS - 3 * (COLUMNS > 5),
}
CAUSAL = torch.ones(2, 1, 12, 12, dtype=torch.bool).tril()


@pytest.mark.parametrize(
    "options",
    [{"attention_mask": ONES}, {"attention_mask": CAUSAL}, {"use_cache": False}, {}],
    ids=["mask", "4-D mask", "no cache", "cache"],
)
@pytest.mark.parametrize("name", POSITIONS)
@pytest.mark.parametrize("family", ["llama", "qwen3_vl"])
def test_irregular_positions_are_read_as_stock_reads_them(family, name, options):
    assert_call_matches(family, lambda model: model(IDS, position_ids=POSITIONS[name], **options).logits)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_5_text", {"position_ids": POSITIONS["repeated"], "attention_mask": ONES}),
        ("llama", {"position_ids": 0 * COLUMNS, "attention_mask": ONES}),
        ("llama", {"position_ids": COLUMNS % 6, "attention_mask": CAUSAL}),
        ("qwen3_vl", {"position_ids": POSITIONS["gapped"].expand(3, 2, 12), "use_cache": False}),
        ("qwen3_vl", {"position_ids": POSITIONS["gapped"].expand(4, 2, 12), "use_cache": False}),
    ],
)
def test_other_positions_are_read_as_stock_reads_them(family, options):
    assert_call_matches(family, lambda model: model(IDS, **options).logits)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"position_ids": COLUMNS % 6 * 2}, "unclear where the samples begin"),
        ("qwen3_5_text", {"position_ids": POSITIONS["gapped"], "use_cache": False}, "skip or repeat"),
        ("qwen3_5_text", {"attention_mask": COLUMNS != 4}, "middle of a sample"),
        ("llama", {"attention_mask": ONES / 2}, "fractions"),
        (
            "llama",
            {"cu_seq_lens_q": torch.tensor([0, 12, 24]), "cu_seq_lens_k": torch.tensor([0, 6, 24])},
            "cu_seq_lens_k differs",
        ),
    ],
)
def test_a_layout_without_one_right_reading_is_refused(family, options, message):
    with pytest.raises(TigonError, match=message):
        accelerated(small(family))(IDS, **options)


def test_under_flash_attention_only_a_restart_begins_a_sample():
    model, positions = accelerated(small("llama")), COLUMNS % 6 * 2
    expected = model(IDS, position_ids=positions, attention_mask=1 + COLUMNS // 6).logits
    model.config._attn_implementation_internal = "flash_attention_2"
    assert torch.equal(model(IDS, position_ids=positions, use_cache=False).logits, expected)


WITH_IMAGE = one_row([chat(3, image(4, 6), 5)])


def test_one_row_of_positions_also_places_images():
    positions = torch.arange(WITH_IMAGE["input_ids"].shape[1])[None]
    assert_call_matches("qwen3_vl", lambda model: model(**WITH_IMAGE, position_ids=positions).loss)


def test_images_among_embeddings_are_numbered_as_text():
    def run(model):
        embeddings = model.get_input_embeddings()(WITH_IMAGE["input_ids"])
        return model(**without(WITH_IMAGE, "input_ids"), inputs_embeds=embeddings).loss

    assert_call_matches("qwen3_vl", run)


def test_token_types_that_contradict_the_ids_are_refused():
    with pytest.raises(TigonError, match="mm_token_type_ids"):
        accelerated(small("qwen3_vl"))(**WITH_IMAGE | {"mm_token_type_ids": 0 * WITH_IMAGE["input_ids"]})


def test_precomputed_boundaries_reach_the_tower():
    boundaries = torch.tensor([0, 8, len(WITH_IMAGE["pixel_values"])], dtype=torch.int32)
    assert_call_matches("qwen3_vl", lambda model: model(**WITH_IMAGE, image_cu_seqlens=boundaries).loss)


def test_hidden_states_may_be_asked_for_by_layer():
    assert_call_matches("llama", lambda model: model(IDS, output_hidden_states=[0]).hidden_states[0])


def test_a_tuple_holds_the_logits_in_stocks_place():
    assert_call_matches("llama", lambda model: model(IDS, labels=IDS, return_dict=False)[1])


def test_the_passes_of_tigon_train_run_no_checks(monkeypatch):
    model = accelerated(small("qwen3_vl_moe"))
    for module, name in [
        (layers, "check_text_layer"),
        (moe, "_computes_swiglu"),
        (stacks, "check_text_stack"),
        (stacks, "text_table"),
        (vision, "check_vision_block"),
    ]:
        monkeypatch.delattr(module, name)
    batch = pack([chat(3, image(4, 6), 5)], model.config)
    with OperatorTrace() as trace:
        loss = compute_loss(model, PassInputs(batch), PassContext(), batch.labelled).loss
    assert loss.isfinite() and not trace.named("isclose") and not trace.calls["aten::_local_scalar_dense"]
