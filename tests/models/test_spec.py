"""Each family's declaration agrees with the model that transformers builds for it."""

import pytest
import torch
from torch import nn

from support.adapted import with_lora
from support.families import build, make_config
from tigon.errors import TigonError
from tigon.models.families import SPECS, has_head_class, lookup_spec, spec_of
from tigon.models.locations import Role, locate
from tigon.models.spec import Axis

EVERY_FAMILY = pytest.mark.parametrize("family", SPECS)


@EVERY_FAMILY
def test_the_declared_modules_exist(family):
    model, spec = build(family), SPECS[family]
    assert spec_of(model) is spec_of(model.config) is spec and has_head_class(spec, model)
    assert spec.embedding_of(model) is model.get_input_embeddings()
    assert spec.head_of(model) is model.get_output_embeddings()
    assert (spec.tower_of(model) is not None) == hasattr(model.config, "vision_config")
    for layer in spec.layers_of(model):
        mixer = spec.mixer_of(layer)
        block = getattr(layer, mixer.name)
        linears = {name for name, child in block.named_children() if isinstance(child, nn.Linear)}
        assert linears == {each.name for each in (*mixer.inputs, mixer.output)}
        assert mixer.qk_norm == hasattr(block, "q_norm")
        for norm in (mixer.norm, spec.mlp.norm):
            assert type(getattr(layer, norm)).__name__ in spec.norm.classes
        assert (spec.experts_of(layer) is not None) == spec.has_experts


@EVERY_FAMILY
def test_every_matrix_has_a_role(family):
    matrices = [name for name, parameter in build(family).named_parameters() if parameter.dim() > 1]
    assert [name for name in matrices if locate(SPECS[family], name).role is Role.OTHER] == []


@pytest.mark.parametrize(
    ("name", "role", "axis", "low_precision"),
    [
        ("self_attn.q_proj.weight", Role.ATTENTION, Axis.OUTPUT, True),
        ("self_attn.q_proj.bias", Role.ATTENTION, Axis.OUTPUT, False),
        ("self_attn.q_proj.base_layer.weight", Role.ATTENTION, Axis.OUTPUT, True),
        ("self_attn.q_proj.lora_A.default.weight", Role.ATTENTION, None, False),
        ("self_attn.q_proj.lora_B.default.weight", Role.ATTENTION, Axis.OUTPUT, False),
        ("self_attn.o_proj.lora_A.default.weight", Role.ATTENTION, Axis.INPUT, False),
        ("self_attn.o_proj.lora_B.default.weight", Role.ATTENTION, None, False),
        ("self_attn.q_norm.weight", Role.ATTENTION, None, False),
        ("linear_attn.in_proj_qkv.weight", Role.LINEAR_ATTENTION, Axis.OUTPUT, True),
        ("linear_attn.in_proj_a.weight", Role.LINEAR_ATTENTION, Axis.OUTPUT, False),
        ("mlp.down_proj.weight", Role.MLP, Axis.INPUT, True),
        ("mlp.gate.weight", Role.ROUTER, None, False),
        ("mlp.experts.down_proj", Role.EXPERTS, None, True),
        ("mlp.shared_expert.down_proj.weight", Role.SHARED_EXPERT, None, True),
        ("mlp.shared_expert_gate.weight", Role.SHARED_EXPERT, None, False),
        ("input_layernorm.weight", Role.OTHER, None, False),
    ],
)
def test_a_name_within_a_layer_is_located(name, role, axis, low_precision):
    layer = "model.language_model.layers.12"
    assert locate(SPECS["qwen3_5_moe"], f"{layer}.{name}") == (role, 12, layer, axis, low_precision)


@pytest.mark.parametrize(
    ("block", "name", "role"),
    [
        ("blocks.3", "mlp.linear_fc1.weight", Role.TOWER),
        ("merger", "norm.weight", Role.MERGER),
        ("deepstack_merger_list.1", "linear_fc2.bias", Role.DEEPSTACK_MERGER),
    ],
)
def test_a_name_within_the_tower_is_located(block, name, role):
    location = locate(SPECS["qwen3_vl"], f"model.visual.{block}.{name}")
    assert location == (role, None, f"model.visual.{block}", None, False) and location.is_vision


def test_a_spec_looks_through_pefts_wrapper():
    model = build("qwen3_vl")
    adapted = with_lora(model, target_modules=["q_proj"])
    assert spec_of(adapted).layers_of(adapted) is model.model.language_model.layers


def test_only_a_family_with_deepstack_mergers_has_deepstack_layers():
    depths = [SPECS[family].dims(make_config(family)).deepstack_layers for family in ("qwen3_vl", "qwen3_5")]
    assert depths == [3, 0]


def test_an_unsupported_family_has_no_spec():
    assert lookup_spec("gpt2") is lookup_spec(torch.nn.ReLU()) is None
    with pytest.raises(TigonError, match=r"does not support gpt2 models\. It supports llama, "):
        spec_of("gpt2")
