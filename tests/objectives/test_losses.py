"""Preference losses, weighted and dynamic likelihood, and evaluation, against plain PyTorch."""

import copy
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import logsigmoid
from torch.profiler import ProfilerActivity, profile

from support.accelerated import pack
from support.adapted import stir
from support.bounds import assert_tensors_match
from support.chats import IGNORED, chat, mixed_chats
from support.devices import ONE_GPU_PATH
from support.families import VOCABULARY, build
from support.hosts.layouts import one_row, without
from support.reference import gradients_of, mixed_reference, stock_copy
from tigon.config.step_settings import Lora, StepSettings
from tigon.engine.step import TrainingStep
from tigon.finetune.lora import add_adapters
from tigon.models.batch import Sample, pack_samples
from tigon.objectives.dpo import Dpo
from tigon.objectives.sft import Sft

UNFROZEN = StepSettings(precision="fp32", freeze_vision_tower=False, freeze_multi_modal_projector=False)
PAIRS = [*mixed_chats("qwen3_vl_moe"), *mixed_chats("qwen3_vl_moe", 1)][:6]


def token_log_probs(model, sample):
    logits = model(**without(one_row([sample]), "labels"), use_cache=False).logits[0, :-1].double()
    labels = sample.labels[1:]
    return logits.log_softmax(-1)[labels != IGNORED].gather(1, labels[labels != IGNORED, None])[:, 0]


def reference_loss(settings, policy, reference):
    losses = []
    for pair in zip(PAIRS[::2], PAIRS[1::2], strict=True):
        c, r = (token_log_probs(policy, sample) for sample in pair)
        c0, r0 = (token_log_probs(reference, sample).detach() for sample in pair)
        summed, mean = (c.sum() - c0.sum()) - (r.sum() - r0.sum()), c.mean() - r.mean()
        beta, smoothing = settings.beta, settings.label_smoothing
        odds = mean - torch.log1p(-c.mean().exp()) + torch.log1p(-r.mean().exp())
        gain, loss = c.sum() - c0.sum(), r.sum() - r0.sum()
        every = {
            "sigmoid": -(1 - smoothing) * logsigmoid(beta * summed) - smoothing * logsigmoid(-beta * summed),
            "hinge": (1 - beta * summed).relu(),
            "ipo": (mean - (c0.mean() - r0.mean()) - 0.5 / beta) ** 2,
            "orpo": -c.mean() - beta * logsigmoid(odds),
            "simpo": -logsigmoid(beta * mean - settings.simpo_gamma),
            "kto_pair": (
                2 - (beta * (gain - loss.relu())).sigmoid() - (beta * (gain.relu() - loss)).sigmoid()
            )
            / 2,
        }
        losses.append(every[settings.loss] - settings.sft_weight * c.mean())
    return torch.stack(losses).mean()


def assert_same(step, micro_batches, loss, stock):
    loss.backward()
    ours, _ = step.accumulate(micro_batches)
    assert_tensors_match(step.gradients() | {"loss": ours}, gradients_of(stock) | {"loss": loss})


@pytest.mark.parametrize("loss", ["sigmoid", "hinge", "ipo", "orpo", "simpo", "kto_pair"])
@ONE_GPU_PATH
def test_preference_losses_and_their_gradients(loss, device):
    settings = Dpo(loss, beta=0.3, sft_weight=0.2, label_smoothing=0.1)
    reference, policy = build("qwen3_vl_moe"), build("qwen3_vl_moe")
    policy.lm_head.weight.data += 0.02 * torch.randn(
        policy.lm_head.weight.shape, generator=torch.Generator().manual_seed(3)
    )
    stock = stock_copy(policy)
    expected = reference_loss(settings, stock, stock_copy(reference))
    step = TrainingStep(policy, replace(UNFROZEN, objective=settings), device, reference=reference)
    splits = [PAIRS[:2], PAIRS[2:4], PAIRS[4:]] if loss == "kto_pair" else [PAIRS[:2], PAIRS[2:]]
    assert_same(step, [pack(chats, policy.config) for chats in splits], expected, stock)


@pytest.mark.parametrize("targets", [("all", "experts"), ("q_proj", "lm_head")], ids="+".join)
@ONE_GPU_PATH
def test_under_lora_the_reference_is_the_model_without_its_adapters(targets, device):
    settings = replace(UNFROZEN, method=Lora(targets, rank=4), objective=Dpo())
    step, stock = TrainingStep(build("qwen3_vl_moe"), settings, device), build("qwen3_vl_moe")
    add_adapters(stock, settings.method, settings)
    stock.load_state_dict(stir(step.model).state_dict())
    stock = stock_copy(stock)
    expected = reference_loss(settings.objective, stock, stock_copy(build("qwen3_vl_moe")))
    assert_same(step, [pack(PAIRS, stock.config)], expected, stock)


@ONE_GPU_PATH
def test_full_tuning_starts_at_log_2_and_its_reference_stays_put(device):
    settings = replace(UNFROZEN, precision="bf16", objective=Dpo(), learning_rate=1e-3)
    step = TrainingStep(build("qwen3_vl_moe"), settings, device)
    results = [step.run([pack(PAIRS, step.model.config)]) for _ in range(5)]
    assert results[0].loss.item() == pytest.approx(0.693147, abs=1e-5)
    assert results[-1].loss < 0.3 and results[-1].metrics["rewards/accuracies"] == 1
    assert step.evaluate([[pack(PAIRS, step.model.config)]])["eval_rewards/margins"] > 1


@pytest.mark.parametrize("dynamic", [False, True], ids=["plain", "dynamic"])
@ONE_GPU_PATH
def test_weighted_tokens(dynamic, device):
    model, chats = build("llama"), mixed_chats("llama")
    stock, weights = stock_copy(model), [torch.rand(len(sample)) + 0.5 for sample in chats]
    log_probs = torch.cat([token_log_probs(stock, sample) for sample in chats])
    factors = torch.cat([w[1:][c.labels[1:] != IGNORED] for w, c in zip(weights, chats, strict=True)])
    expected = -(log_probs * factors * (log_probs.detach().exp() if dynamic else 1)).mean()
    samples = [Sample(c.input_ids, c.labels, weights=w) for w, c in zip(weights, chats, strict=True)]
    step = TrainingStep(model, replace(UNFROZEN, objective=Sft(dft=dynamic)), device)
    assert_same(
        step, [pack_samples(part, model.config) for part in (samples[:1], samples[1:])], expected, stock
    )


@ONE_GPU_PATH
def test_evaluation_gives_the_mean_over_tokens_and_changes_nothing(device):
    step, chats = TrainingStep(build("qwen3_vl"), UNFROZEN, device), mixed_chats("qwen3_vl")
    before = copy.deepcopy(step.model.state_dict())
    metrics = step.evaluate([pack([sample], step.model.config)] for sample in chats)
    assert metrics["eval_loss"] == pytest.approx(mixed_reference("qwen3_vl").loss, rel=1e-5)
    assert metrics["eval_accuracy"] == pytest.approx(
        step.accumulate([pack(chats, step.model.config)])[1].item()
    )
    torch.testing.assert_close(step.model.state_dict(), before, rtol=0, atol=0)
    assert step.model.training


def test_evaluation_never_holds_all_the_logits():
    step = TrainingStep(build("llama", num_hidden_layers=1), UNFROZEN, torch.device("cpu"))
    batch = pack([chat(500)] * 20, step.model.config)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True) as profiler:
        step.evaluate([[batch]])
    largest = max(event.cpu_memory_usage for event in profiler.events() if "empty" in event.name)
    assert 0 < largest < batch.labelled * VOCABULARY * 4 * 0.6
