"""Tigon's own training step, against stock transformers and torch's AdamW."""

from dataclasses import replace
from itertools import combinations

import pytest
import torch

from support.accelerated import pack
from support.bounds import assert_matches, assert_tensors_match
from support.chats import IGNORED, chat, long_chats, mixed_chats, unevenly_labelled_chats
from support.devices import ONE_GPU_PATH
from support.families import FAMILIES, MOE, build
from support.low_precision import assert_trains_as_accurately
from support.reference import (
    balance_loss,
    mixed_reference,
    run_stock,
    stock_copy,
    wide_model,
)
from tigon.config.step_settings import StepSettings
from tigon.engine.step import TrainingStep

EVERY_LEVEL = pytest.mark.parametrize("recompute", ["none", "mlp", "products", "layer"])


def make_step(model, device, **settings):
    """Returns a step in fp32, with everything trainable, unless `settings` say otherwise."""
    defaults = {"precision": "fp32", "freeze_vision_tower": False, "freeze_multi_modal_projector": False}
    return TrainingStep(model, StepSettings(**defaults | settings), device)


def batches(step, *micro_batches):
    return [pack(chats, step.model.config) for chats in micro_batches]


def accumulate(step, *micro_batches):
    loss, _ = step.accumulate(batches(step, *micro_batches))
    return loss, step.gradients()


def weights_of(model):
    return {name: parameter.detach().to("cpu", copy=True) for name, parameter in model.named_parameters()}


def changed_since(weights, model):
    return {name for name, weight in weights_of(model).items() if not torch.equal(weight, weights[name])}


def part_of(name):
    return "projector" if ".merger." in name else "tower" if ".visual." in name else "language"


@EVERY_LEVEL
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_match_stock(family, recompute, device):
    step, chats = make_step(build(family), device, recompute=recompute), mixed_chats(family)
    assert_matches(*accumulate(step, chats[:2], chats[2:]), mixed_reference(family))


@pytest.mark.parametrize("family", ["qwen3_vl", "llama"])
def test_a_tied_head_and_its_embedding_share_one_gradient(family, device):
    model, chats = build(family, tied=True), mixed_chats(family)
    reference = run_stock(model, chats)
    assert_matches(*accumulate(make_step(model, device), *([chat] for chat in chats)), reference)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_as_accurate_as_stock(family, device):
    def train(chats):
        step = make_step(wide_model(family, torch.bfloat16), device, precision="bf16")
        return accumulate(step, chats[:2], chats[2:])

    assert_trains_as_accurately(train, family, torch.bfloat16)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama"])
@ONE_GPU_PATH
def test_the_loss_is_divided_once_however_the_step_is_split(family, size, device):
    model, chats = build(family), unevenly_labelled_chats(family, [1, 3, 9, 27])
    reference = run_stock(model, chats)
    split = [chats[start : start + size] for start in range(0, 4, size)]
    assert_matches(*accumulate(make_step(model, device), *split), reference)


@ONE_GPU_PATH
def test_a_short_step_keeps_nothing_of_the_step_before(device):
    step = make_step(build("qwen3_vl_moe"), device)
    step.run(batches(step, *([chat] for chat in mixed_chats("qwen3_vl_moe", seed=1))), lr_factor=0.0)
    assert_matches(*accumulate(step, mixed_chats("qwen3_vl_moe")), mixed_reference("qwen3_vl_moe"))


def test_a_micro_batch_without_labels_adds_nothing(device):
    step, chats = make_step(build("qwen3_vl_moe"), device), mixed_chats("qwen3_vl_moe")
    unlabelled = [chats[2].keeping_labels(0)]
    assert_matches(*accumulate(step, unlabelled, chats, unlabelled), mixed_reference("qwen3_vl_moe"))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_without_labels_changes_no_weight(precision, device):
    step = make_step(build("qwen3_vl_moe"), device, precision=precision)
    before = weights_of(step.model)
    result = step.run(batches(step, [chat.keeping_labels(0) for chat in mixed_chats("qwen3_vl_moe")]))
    assert (result.loss.item(), result.grad_norm.item(), result.accuracy.item()) == (0, 0, 0)
    assert changed_since(before, step.model) == set()


def test_label_smoothing_is_torchs(device):
    model, chats = build("qwen3"), mixed_chats("qwen3")
    reference = run_stock(model, chats, label_smoothing=0.1)
    assert_matches(
        *accumulate(make_step(model, device, label_smoothing=0.1), chats[:1], chats[1:]), reference
    )


def test_accuracy_is_the_share_of_labels_that_are_the_likeliest_token(device):
    chats = []
    for sample, logits, hits in zip(
        mixed_chats("llama"), mixed_reference("llama").logits, (2, 11, 5), strict=True
    ):
        labels = torch.cat([torch.tensor([IGNORED]), logits[:-1].argmin(dim=-1)])
        labels[-hits:] = logits[:-1].argmax(dim=-1)[-hits:]
        labels[1] = IGNORED
        chats.append(replace(sample, labels=labels))
    step = make_step(build("llama"), device)
    result = step.run(batches(step, chats[:2], chats[2:]))
    assert result.accuracy.item() == pytest.approx(18 / sum(chat.labelled for chat in chats))


def mean_balance_loss(router_logits):
    """Averages the balance loss over the MoE layers of one micro-batch."""
    return torch.stack([balance_loss(layer, top_k=2) for layer in torch.cat(router_logits, dim=1)]).mean()


@EVERY_LEVEL
@pytest.mark.parametrize(
    ("family", "options"), [(MOE[0], {}), (MOE[1], {"mlp_only_layers": [1]}), (MOE[2], {})], ids=MOE[:3]
)
def test_the_balance_loss_is_averaged_over_layers_and_micro_batches(family, options, recompute, device):
    model, chats = build(family, **options), mixed_chats(family)
    reference = run_stock(
        model, chats, router_loss=lambda x: 0.5 * (mean_balance_loss(x[:2]) + mean_balance_loss(x[2:])) / 2
    )
    step = make_step(model, device, moe_aux_loss_coef=0.5, recompute=recompute)
    assert_matches(*accumulate(step, chats[:2], chats[2:]), reference)


@pytest.mark.parametrize(("micro_batches", "samples"), [(1, 1), (4, 1), (1, 4)])
@ONE_GPU_PATH
def test_repeating_a_sample_does_not_change_the_balance_loss(micro_batches, samples, device):
    model, chats = build("qwen3_vl_moe"), mixed_chats("qwen3_vl_moe")[:1]
    reference = run_stock(model, chats, router_loss=mean_balance_loss)
    step = make_step(model, device, moe_aux_loss_coef=1.0)
    assert_matches(*accumulate(step, *[chats * samples] * micro_batches), reference)


@pytest.mark.parametrize("max_grad_norm", [0.5, 0.0], ids=["clipped", "unclipped"])
@ONE_GPU_PATH
def test_three_steps_follow_torchs_adamw(max_grad_norm, device):
    model = build("qwen3_vl", tied=True)
    stock, start = stock_copy(model), weights_of(model)
    rates = {"language": 1e-2, "tower": 3e-2, "projector": 2e-2}
    groups = [
        {"params": [parameter], "lr": rates[part_of(name)], "weight_decay": 0.3 * (parameter.ndim > 1)}
        for name, parameter in stock.named_parameters()
    ]
    # A large epsilon keeps Adam from blowing the rounding in tiny gradients up into whole steps.
    optimizer = torch.optim.AdamW(groups, betas=(0.8, 0.9), eps=1e-2)
    factors = [0.5, 1.0, 0.25]
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda index: factors[index % 3])
    step = make_step(
        model,
        device,
        learning_rate=rates["language"],
        vision_lr=rates["tower"],
        merger_lr=rates["projector"],
        weight_decay=0.3,
        adam_beta1=0.8,
        adam_beta2=0.9,
        adam_epsilon=1e-2,
        max_grad_norm=max_grad_norm,
    )
    for seed, factor in enumerate(factors):
        chats = mixed_chats("qwen3_vl", seed)
        reference = run_stock(stock, chats)
        for name, parameter in stock.named_parameters():
            parameter.grad = reference.gradients[name]
        norm = torch.nn.utils.clip_grad_norm_(stock.parameters(), max_grad_norm or float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        result = step.run(batches(step, chats[:1], chats[1:]), lr_factor=factor)
        assert {value.device for value in (result.loss, result.grad_norm, result.accuracy)} == {device}
        assert result.loss.item() == pytest.approx(reference.loss, rel=1e-5)
        assert result.grad_norm.item() == pytest.approx(norm.item(), rel=1e-4)
    moves = [
        {name: w.double() - start[name] for name, w in weights_of(m).items()} for m in (step.model, stock)
    ]
    assert_tensors_match(*moves, bound=2e-3)  # A move of 1e-4 shows the rounding of a weight near 1.


PARTS = ("tower", "projector", "language")
TRAINABLE = [parts for count in (1, 2, 3) for parts in combinations(PARTS, count)]


@pytest.mark.parametrize("trains", TRAINABLE, ids="+".join)
@ONE_GPU_PATH
def test_frozen_parts_keep_every_bit_and_the_others_move(trains, device):
    step = make_step(
        build("qwen3_vl_moe"),
        device,
        precision="bf16",
        learning_rate=1e-2,
        weight_decay=0.1,
        freeze_vision_tower="tower" not in trains,
        freeze_multi_modal_projector="projector" not in trains,
        freeze_language_model="language" not in trains,
    )
    before = weights_of(step.model)
    for _ in range(3):
        step.run(batches(step, mixed_chats("qwen3_vl_moe")))
    assert changed_since(before, step.model) == {name for name in before if part_of(name) in trains}
    sizes = {part: sum(w.numel() for name, w in before.items() if part_of(name) == part) for part in PARTS}
    assert sorted((g.size, g.trains) for g in step.groups) == sorted((sizes[p], p in trains) for p in PARTS)


@EVERY_LEVEL
@pytest.mark.parametrize("trains", PARTS)
@ONE_GPU_PATH
def test_gradients_pass_through_frozen_parts(trains, recompute, device):
    step = make_step(
        build("qwen3_vl_moe"),
        device,
        recompute=recompute,
        freeze_vision_tower=trains != "tower",
        freeze_multi_modal_projector=trains != "projector",
        freeze_language_model=trains != "language",
    )
    expected = {n: g for n, g in mixed_reference("qwen3_vl_moe").gradients.items() if part_of(n) == trains}
    assert_tensors_match(accumulate(step, mixed_chats("qwen3_vl_moe"))[1], expected)


def test_a_single_process_is_a_mesh_of_size_one_with_no_process_group():
    step = make_step(build("llama"), torch.device("cpu"))
    assert step.run(batches(step, [chat(9)])).grad_norm > 0
    assert step.mesh.layout.ranks == 1 and not step.mesh.is_distributed
    assert not torch.distributed.is_initialized()


def test_by_default_only_the_language_model_trains():
    step = TrainingStep(build("qwen3_vl"), StepSettings(), torch.device("cpu"))
    assert {part_of(name) for name, p in step.model.named_parameters() if p.requires_grad} == {"language"}
    assert [group.learning_rate for group in step.groups if group.trains] == [5e-5]
    assert step.report.replaced


@ONE_GPU_PATH
def test_text_alone_trains_nothing_when_only_the_projector_trains(device):
    step = make_step(build("qwen3_vl"), device, freeze_vision_tower=True, freeze_language_model=True)
    before = weights_of(step.model)
    result = step.run(batches(step, [chat(9)]))
    assert result.loss.item() == pytest.approx(run_stock(build("qwen3_vl"), [chat(9)]).loss, rel=1e-5)
    assert changed_since(before, step.model) == set()


@pytest.mark.parametrize("precision", ["bf16", "pure_bf16"])
def test_bf16_training_memorises_a_batch(precision, device):
    step = make_step(build("qwen3_vl_moe"), device, precision=precision, learning_rate=3e-3)
    results = [step.run(batches(step, mixed_chats("qwen3_vl_moe"))) for _ in range(20)]
    assert results[0].accuracy.item() < 0.1
    assert results[-1].accuracy.item() > 0.9
    assert results[-1].loss.item() < results[0].loss.item() / 3


@pytest.mark.parametrize(("precision", "recompute"), [("bf16", "none"), ("pure_bf16", "layer")])
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "llama"])
def test_a_step_reads_nothing_back_from_the_gpu(family, precision, recompute, gpu_device):
    step = make_step(
        build(family, wide=True),
        gpu_device,
        precision=precision,
        recompute=recompute,
        moe_aux_loss_coef=0.01 if family in MOE else 0.0,
    )
    step.run(batches(step, mixed_chats(family)))  # The first step may upload tables.
    chats = long_chats(family)
    pinned = [batch.pin_memory() for batch in batches(step, chats[:2], chats[2:])]
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = step.run(pinned)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert 0 < result.loss.item() < 20
    assert 0 < result.grad_norm.item() < float("inf")
