"""Guards against the ways in which distributed training commonly hangs or goes wrong."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from support.bounds import assert_matches
from support.chats import chat, image, unevenly_labelled_chats, video
from support.families import build
from support.parallel.divided import (
    Case,
    alone,
    as_a_rank,
    assert_same_training,
    routed_by_token,
    tokens_choosing,
    traffic,
)
from support.reference import run_stock

A, B, V, TEXT = chat(3, image(4, 6), 9), chat(2, image(6, 6), 5), chat(2, video(2, 4, 4), 7), chat(17)
NO_BALANCE = {"moe_aux_loss_coef": 0}


def whole_gradients(outcomes):
    wholes = {}
    for name, (box, values) in (item for outcome in outcomes for item in outcome.gradients.items()):
        box.of(wholes.setdefault(name, torch.zeros(box.frame))).copy_(torch.from_numpy(values))
    return wholes


@pytest.mark.parametrize(
    ("steps", "tower_passes"),
    [([[[A], [TEXT]], [[TEXT], [A]], [[TEXT], [TEXT]]], [1, 1, 0]), ([[[A, V], [B]]], [1])],
    ids=["images and text", "images and video"],
)
def test_ranks_run_the_same_collectives_whatever_media_they_hold(steps, tower_passes, pool, tmp_path):
    case = Case({"shard": 2}, "qwen3_vl", steps=steps)
    folder = case.save(tmp_path)
    assert_same_training(pool(2).run(as_a_rank, case, folder), alone(case, folder))
    first, second = pool(2).run(traffic, case, folder)
    assert first == second
    assert [calls.count(("tower", ())) for calls in first] == tower_passes


@pytest.mark.parametrize("layout", [{}, {"shard": 2}, {"expert": 2}])
def test_unused_experts_get_a_gradient_of_exactly_zero(layout, pool, tmp_path):
    case = Case(layout, steps=[[[tokens_choosing(0, 9)], [tokens_choosing(2, 12)]]])
    gradients = whole_gradients(pool(2).run(as_a_rank, case, case.save(tmp_path, routed_by_token)))
    expert_weights = [gradient for name, gradient in gradients.items() if ".experts." in name]
    assert len(expert_weights) == 8
    for weight in expert_weights:
        assert weight.flatten(1).any(1).tolist() == [True] * 4 + [False] * 4


@pytest.mark.parametrize(
    "split", [[[0], [1], [2], [3]], [[0, 1], [2, 3]], [[0, 1, 2, 3]], [[0], [1], [2, 3]]]
)
def test_the_loss_is_one_mean_over_all_ranks_labels(split, pool, tmp_path):
    chats = unevenly_labelled_chats("qwen3_vl", [1, 3, 9, 27])
    case = Case({"shard": 2}, "qwen3_vl", steps=[[[chats[index] for index in batch] for batch in split]])
    ranks = pool(2).run(as_a_rank, case, case.save(tmp_path))
    assert_matches(ranks[0].metrics[0][0], whole_gradients(ranks), run_stock(build("qwen3_vl"), chats))


@pytest.mark.parametrize(("copies", "recompute"), [(2, "none"), (8, "none"), (8, "layer")])
def test_the_balance_loss_does_not_grow_with_ranks_or_accumulation(copies, recompute, pool, tmp_path):
    once = Case({}, settings={"moe_aux_loss_coef": 1}, steps=[[[A]]])
    case = Case({"expert": 2}, settings=once.settings | {"recompute": recompute}, steps=[[[A]] * copies])
    folder = case.save(tmp_path)
    assert_same_training(pool(2).run(as_a_rank, case, folder), alone(once, folder))


@pytest.mark.parametrize("tied", [True, False])
def test_the_fused_loss_runs_on_a_sharded_head(tied, pool, tmp_path):
    case = Case(
        {"shard": 2}, "llama", model={"tied": tied}, steps=[[[chat(9 + n, seed=n)] for n in range(4)]] * 3
    )
    folder = case.save(tmp_path)
    ranks = pool(2).run(as_a_rank, case, folder)
    assert_same_training(ranks, alone(case, folder))
    head, table = (ranks[1].weights[name][1] for name in ("lm_head.weight", "model.embed_tokens.weight"))
    assert np.array_equal(head, table) == tied


@pytest.mark.parametrize("layout", [{}, {"pipeline": 2}])
@pytest.mark.parametrize("offload", ["none", "optimizer"])
def test_copies_round_alike_in_pure_bf16(layout, offload, pool, tmp_path):
    case = Case(layout, "qwen3_vl", {"precision": "pure_bf16", "offload": offload}, {"tied": True})
    first, second = (outcome.weights for outcome in pool(2).run(as_a_rank, case, case.save(tmp_path)))
    assert "lm_head.weight" in first.keys() & second.keys()
    for name in first.keys() & second.keys():
        assert np.array_equal(first[name][1], second[name][1]), name


@pytest.mark.parametrize("keeps_model_gathered", [True, False])
def test_gradients_are_reduced_once_a_step_where_memory_allows(keeps_model_gathered, pool, tmp_path):
    case = Case({"shard": 2}, steps=[[[A]] * 2, [[A]] * 6], keeps_model_gathered=keeps_model_gathered)
    one, three = (
        Counter(name for name, _ in calls) for calls in pool(2).run(traffic, case, case.save(tmp_path))[0]
    )
    for name in ("reduce_scatter_tensor", "all_gather_into_tensor"):
        assert three[name] == one[name] * (1 if keeps_model_gathered else 3) > 0
    assert three["all_reduce"] == one["all_reduce"]


def test_a_first_micro_batch_without_images_trains_when_gradients_are_reduced_once(pool, tmp_path):
    steps = [[[TEXT], [TEXT], [A], [B]]]
    case = Case({"shard": 2}, settings={"precision": "bf16"}, steps=steps, keeps_model_gathered=True)
    folder = case.save(tmp_path)
    expected = alone(case, folder).metrics[0]
    assert pool(2).run(as_a_rank, case, folder)[0].metrics[0] == pytest.approx(expected, rel=2e-2)


def test_layers_under_expert_parallelism_are_gathered_once_a_step(pool, tmp_path):
    steps = [[[A]] * 2, [[A], [B]] * 3]
    case = Case({"shard": 2, "expert": 2}, settings={"recompute": "products"}, steps=steps, keeps_blocks=True)
    folder = case.save(tmp_path)
    assert_same_training(pool(2).run(as_a_rank, case, folder), alone(case, folder))
    once, each_time = (
        Counter(name for name, _ in pool(2).run(traffic, replace(case, keeps_blocks=keeps), folder)[0][1])
        for keeps in (True, False)
    )
    assert once["reduce_scatter_tensor"] == each_time["reduce_scatter_tensor"]
    blocks, passes = 4 + 4, 3 * 2  # Text and tower blocks; both passes of three micro-batches.
    assert each_time["all_gather_into_tensor"] - once["all_gather_into_tensor"] == blocks * (passes - 1)


@pytest.mark.parametrize(
    ("node", "first_expert", "sends"),
    [(4, 0, 0), (4, 2, 1), (4, 3, 2), (2, 5, 1)],
    ids=["own experts", "two on one rank", "two ranks", "two ranks of another node"],
)
def test_a_token_leaves_once_for_each_rank_or_node(node, first_expert, sends, pool, tmp_path):
    tokens, layers, width, routing_width = 64, 4, 64, 4
    # The other ranks' tokens choose only their own rank's experts.
    step = [[tokens_choosing(first_expert, tokens)], *([tokens_choosing(2 * rank, 9)] for rank in (1, 2, 3))]
    case = Case({"expert": 4, "node": node}, steps=[step], settings=NO_BALANCE)
    folder = case.save(tmp_path, routed_by_token)

    def rows_sent(width, without_padding):
        (calls,), *_ = pool(4).run(traffic, case, folder, without_padding)
        return sum(shape[0] for name, shape in calls if name == "all_to_all_single" and shape[1:] == (width,))

    assert rows_sent(routing_width, True) == sends * tokens * layers
    # The fixed chunk's send slots leave and return even if they are empty, in both passes.
    slots = (node - 1) * (4 // node) * int(tokens / 2 * (1 - (3 / 4) ** 2))
    assert 0 <= rows_sent(width, False) / (2 * layers) - sends * tokens <= 2 * slots


@pytest.mark.parametrize("node", [4, 2])
def test_a_rank_with_all_the_load_receives_it_in_rounds_and_drops_no_token(node, pool, tmp_path):
    tokens, width = 64, 64
    step = [[tokens_choosing(6, tokens - rank)] for rank in range(4)]
    case = Case({"expert": 4, "node": node}, steps=[step], evaluates=False)
    folder = case.save(tmp_path, routed_by_token)
    assert_same_training(pool(4).run(as_a_rank, case, folder), alone(case, folder))
    (calls,) = pool(4).run(traffic, case, folder)[3]
    returned = [shape[0] for name, shape in calls if name == "all_to_all_single" and shape[1:] == (width,)]
    assert max(returned) <= 2 * tokens


@pytest.mark.parametrize(
    ("layout", "failure"),
    [
        ({"expert": 4, "shard": 4}, (2, "experts_forward", 5)),
        ({"expert": 2, "tensor": 2}, (0, "experts_backward", 3)),
        ({"pipeline": 2, "virtual": 2, "shard": 2}, (3, "layer_backward", 2)),
    ],
    ids=str,
)
def test_a_step_in_which_one_rank_runs_out_of_memory_is_tried_again(layout, failure, pool, tmp_path):
    steps = [[[A], [TEXT], [B], [V], [A]]]
    case = Case(layout, steps=steps, chunks=2, runs_out_of_memory=failure)
    folder = case.save(tmp_path)
    assert_same_training(pool(4).run(as_a_rank, case, folder), alone(case, folder))
