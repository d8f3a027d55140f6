import re
from dataclasses import replace
from itertools import product

import pytest
import torch

from support.families import make_config
from tigon import TigonError
from tigon.config.step_settings import StepSettings
from tigon.parallel.layout import KEYS, Layout, LayoutConstraints, valid_layouts
from tigon.parallel.shards import Region
from tigon.plan.meta_model import MetaModel

OPEN = ("expert", "shard")
MOE_30B = LayoutConstraints(48, 32, 4, 128)
MOE_235B = LayoutConstraints(94, 64, 4, 128)
DENSE = LayoutConstraints(36, 32, 8)


def test_open_sizes_take_every_value_that_works_and_the_others_stay():
    layouts = valid_layouts(Layout(12, 4, tensor=2), [*KEYS.keys() - {"tensor"}], MOE_30B)
    found = {name: {getattr(layout, name) for layout in layouts} for name in KEYS}
    assert (found["tensor"], found["pipeline"], found["context"]) == ({2}, {1, 2, 3, 6}, {1, 2})
    assert (found["expert"], found["shard"]) == ({1, 2, 4}, {1, 2, 3, 6})
    assert all(valid_layouts(layout, (), MOE_30B) == [layout] for layout in layouts)


@pytest.mark.parametrize(
    ("model", "ranks", "sizes"),
    [
        (MOE_30B, 16, {"pipeline": 2, "virtual": 12, "expert": 8}),
        (MOE_235B, 64, {"expert": 64}),
        (MOE_235B, 64, {"pipeline": 8, "virtual": 4, "expert": 8}),
        (MOE_235B, 256, {"tensor": 2, "pipeline": 8, "virtual": 4, "expert": 32}),
        (LayoutConstraints(40, 16, 2, 256), 16, {"pipeline": 2, "virtual": 12, "expert": 8}),
        (LayoutConstraints(48, 32, 2, 256), 128, {"tensor": 2, "pipeline": 8, "virtual": 4, "expert": 16}),
    ],
)
def test_published_layouts_are_taken_even_where_layers_do_not_divide(model, ranks, sizes):
    stages = valid_layouts(Layout(ranks, 8, **sizes), ["shard"], model)[0].stages(model.layers)
    assert [layer for stage in stages for layer in stage] == list(range(model.layers))
    assert max(map(len, stages)) - min(map(len, stages)) <= 1 and len(stages[-1]) == min(map(len, stages))


def test_ranks_that_share_rows_must_divide_the_delta_rules_heads():
    with pytest.raises(TigonError, match=r"16 linear key heads.*context_parallel_size: 16"):
        valid_layouts(Layout(32, 8, context=32), OPEN, LayoutConstraints(60, 32, 2, 512, linear_key_heads=16))


def test_the_first_and_last_stages_can_be_given_alone():
    layout = Layout(64, 8, pipeline=8, stage_layers=(10, None, 12))
    assert list(map(len, layout.stages(94))) == [10, *[12] * 7]


def test_whatever_is_refused_comes_with_a_layout_that_works():
    refused = 0
    for ranks, *sizes in product((1, 6, 8), (1, 2, 3), (1, 30), (1, 8), (1, 3, 4), (1, 3, 8), (1, 4)):
        asked = Layout(ranks, ranks, **dict(zip(KEYS, sizes, strict=True)))
        try:
            valid_layouts(asked, (), MOE_30B)
        except TigonError as error:
            advice = dict(re.findall(r"(\w+): (\d+)", str(error).partition("It would work with")[2]))
            changes = {name: int(advice[key]) for name, key in KEYS.items() if key in advice}
            assert changes and valid_layouts(replace(asked, **changes), (), MOE_30B)
            refused += 1
    assert refused > 500


@pytest.mark.parametrize(
    ("sizes", "model", "message"),
    [
        ({"tensor": 8}, MOE_30B, r"divide the model's 4 key heads\. .* tensor_parallel_size: 4\."),
        ({"expert": 2}, DENSE, r"needs experts.* expert_parallel_size: 1\."),
        (
            {"pipeline": 2, "stage_layers": (10, 12)},
            MOE_30B,
            r"of the 48 layers\. .* pipeline_layers: auto\.",
        ),
        (
            {"shard": 8},
            replace(DENSE, unshardable="of DoRA"),
            r"because of DoRA\. .* data_shard_size: 1\.",
        ),
    ],
)
def test_a_refusal_names_its_cause(sizes, model, message):
    with pytest.raises(TigonError, match=message):
        valid_layouts(Layout(8, 8, **sizes), (), model)


def with_reference(**changes):
    return MetaModel(
        make_config("qwen3_vl_moe"), StepSettings(), make_config("qwen3_vl_moe", **changes)
    ).subject(2)


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("pipeline", {"num_hidden_layers": 2}, "same layers"),
        ("pipeline", {"num_hidden_layers": 9}, "same layers"),
        ("pipeline", {"hidden_size": 32}, "same hidden size"),
        ("pipeline", {"vision": {"deepstack_visual_indexes": [0]}}, "same deepstack features"),
        ("expert", {"num_experts": 4}, "same experts"),
        ("tensor", {"num_key_value_heads": 1}, "ref_model's 1 key heads"),
        ("tensor", {"attention_bias": True}, "split ref_model, because its projections have biases"),
        ("context", {"num_attention_heads": 3, "num_key_value_heads": 1}, "ref_model's 3 heads"),
    ],
)
def test_a_reference_must_suit_the_layout_too(name, changes, cause):
    with pytest.raises(TigonError, match=f"{cause}.* It would work with {KEYS[name]}: 1"):
        valid_layouts(Layout(2, 2, **{name: 2}), (), with_reference(**changes))


def test_experts_are_spread_only_beside_a_reference_with_as_many():
    layouts = [valid_layouts(Layout(2, 2), OPEN, with_reference(num_experts=count)) for count in (8, 16)]
    assert [{layout.expert for layout in each} for each in layouts] == [{1, 2}, {1}]


@pytest.mark.parametrize("dims", [(), (0,), (1,), (2,), (0, 2), (1, 1)])
@pytest.mark.parametrize("index", range(4))
def test_a_box_is_cut_into_blocks_in_the_order_of_its_elements(dims, index):
    box, whole = Region.whole((5, 9, 4)), torch.arange(180)
    for dim in dims:
        box = box.split(dim, index, 4)
    for limit in (1, 3, 10, 40, 180):
        blocks = [block.of(whole).flatten().tolist() for block in box.blocks(limit)]
        assert [place for block in blocks for place in block] == box.of(whole).flatten().tolist()
        assert max(map(len, blocks)) <= limit
