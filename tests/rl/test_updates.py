"""A step of GRPO against the formulas, worked out on stock transformers one completion at a time."""

import copy
from dataclasses import replace
from itertools import chain
from unittest import mock

import pytest
import torch

from support.accelerated import accelerated, pack
from support.adapted import stir
from support.bounds import FP32_BOUND, assert_tensors_match
from support.chats import chat
from support.decoding import prompts_of, sample_of, stock_log_softmax
from support.devices import ONE_GPU_PATH, TUNED
from support.families import FAMILIES, IMAGE_TOKEN, MARKERS, VIDEO_TOKEN, build, cast_weights
from support.hosts.layouts import on, padded, without
from support.reference import gradients_of, stock_copy, wide_model
from support.rollouts import grpo_of, prompt_chats, prompt_records
from tigon.config.step_settings import Lora, StepSettings
from tigon.engine.step import TrainingStep
from tigon.generate import decoder as decoder_module
from tigon.generate.requests import Completion, GenerationParams
from tigon.models.batch import Sample
from tigon.objectives.grpo import Grpo, PolicyTerms
from tigon.ops import Forest
from tigon.ops.decoding import Sampling
from tigon.ops.policy import Experience
from tigon.rl.advantages import Episode, group_episodes, pack_episodes, split_micro_batches

_RATE = 0.05
POLICIES = {
    "default": Grpo(),
    "entropy and temperature": Grpo(PolicyTerms(entropy_weight=0.1), temperature=0.7, scales_rewards=False),
    "mini-batches": Grpo(PolicyTerms(0.1, 0.2, 1.2, 0.3), mini_batches=2, iterations=2),
    "gspo": Grpo(PolicyTerms(0.05, 0.08, by_sequence=True), means_by_sequence=True, mini_batches=3),
    "token correction": Grpo(correction="token", correction_cap=1.2, ratio_bounds=(0.7, 1.3)),
    "sequence correction": Grpo(correction="sequence", normalizes_correction=True, mini_batches=2),
}


def step_of(model, device, policy, **settings):
    defaults = {"precision": "fp32", "freeze_vision_tower": False, "freeze_multi_modal_projector": False}
    return TrainingStep(model, StepSettings(objective=policy, **defaults | settings), device)


def with_sgd(step):
    """Returns each update's gradients. AdamW would magnify the rounding of those near zero."""
    seen = []

    def descend(*_, **_options):
        seen.append({name: gradient.cpu().clone() for name, gradient in step.gradients().items()})
        for name, gradient in step.gradients().items():
            step.trained[name].data -= _RATE * gradient
        step.optimizer.discard_gradients()
        return torch.ones((), device=step.model.device)

    step.optimizer.step = descend
    return seen


def reference_updates(stock, chats, groups, policy):
    """Yields each update's loss and gradients."""
    reference, terms, samples = copy.deepcopy(stock), policy.terms, []

    def scores(model, one, tokens):
        every = stock_log_softmax(model, one, tokens, policy.temperature)
        return every.gather(1, tokens.long()[:, None])[:, 0], -(every.exp() * every).sum(1)

    for index, (one, group) in enumerate(zip(chats, groups, strict=True)):
        group = [scored for scored in group if scored.reward.score is not None]
        rewards = torch.tensor([scored.reward.score for scored in group]).double()
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6 if policy.scales_rewards else 1)
        for scored, advantage in zip(group, advantages, strict=True):
            tokens, sampled = scored.completion.tokens, scored.completion.log_probs
            old = scores(reference, one, tokens)[0].detach()
            low, high = policy.ratio_bounds or (0, torch.inf)
            kept = ((sampled - old).exp() >= low) & ((sampled - old).exp() <= high)
            gap = {"none": torch.zeros(1), "token": old - sampled, "sequence": (old - sampled).sum()[None]}
            correction = gap[policy.correction].exp().clamp(max=policy.correction_cap)
            samples.append(
                (index * policy.mini_batches // len(chats), one, tokens, advantage, old, kept, correction)
            )
    mean = torch.cat([sample[-1] for sample in samples]).mean() if policy.normalizes_correction else 1

    for mini_batch in list(range(policy.mini_batches)) * policy.iterations:
        losses = []
        for _, one, tokens, advantage, old, kept, correction in (s for s in samples if s[0] == mini_batch):
            log_probs, entropy = scores(stock, one, tokens)
            ratio = ((log_probs - old).mean() if terms.by_sequence else log_probs - old).exp()
            loss = torch.max(
                -advantage * ratio, -advantage * ratio.clamp(1 - terms.clip_low, 1 + terms.clip_high)
            )
            loss = loss.clamp(max=-advantage * terms.dual_clip) if advantage < 0 else loss
            kl = ((old - log_probs).exp() - (old - log_probs) - 1).clamp(max=10)
            losses.append(
                (loss * correction / mean + terms.kl_weight * kl - terms.entropy_weight * entropy)[kept]
            )
        loss = (
            torch.stack([each.mean() for each in losses]) if policy.means_by_sequence else torch.cat(losses)
        )
        loss.mean().backward()
        yield loss.mean().item(), gradients_of(stock)
        for parameter in stock.parameters():
            parameter.data -= 0 if parameter.grad is None else _RATE * parameter.grad
            parameter.grad = None


def assert_follows_the_formulas(family, device, policy, size):
    model, chats, sampled = build(family), prompt_chats(family), []
    model.lm_head.weight.data[MARKERS.start :] *= 4
    stock, step = stock_copy(model), step_of(model, device, policy)
    gradients, grpo = with_sgd(step), grpo_of(step, size=size, records_routes=not policy.needs_old_log_probs)

    def perturb(_, groups):
        """Adds noise to the log-probabilities, as a rollout in lower precision would."""
        sampled.extend(groups)
        torch.manual_seed(0)
        for scored in chain(*groups) if policy.correction != "none" else ():
            scored.completion.log_probs.add_(0.2 * torch.randn(len(scored.completion.tokens)))

    result = replace(grpo, on_rollout=perturb).run(prompt_records(chats))
    losses, expected = zip(*reference_updates(stock, chats, sampled, policy), strict=True)
    assert result.loss.item() == pytest.approx(sum(losses) / len(losses), abs=1e-5)
    for number, (ours, theirs) in enumerate(zip(gradients, expected, strict=True)):
        ours = {name: each for name, each in ours.items() if name in theirs or each.any()}
        # Each update starts from weights that the rounding of those before has moved.
        assert_tensors_match(ours, theirs, FP32_BOUND * 5**number)
    return result.metrics, [scored.completion for group in sampled for scored in group]


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_has_the_reference_loss_and_gradients(device, family):
    metrics, _ = assert_follows_the_formulas(family, device, POLICIES["entropy and temperature"], 7)
    assert metrics["rollout_gap"] < 1e-5 and metrics["clip_ratio"] == 0


@pytest.mark.slow
@ONE_GPU_PATH
@pytest.mark.parametrize("name", POLICIES)
def test_every_setting_has_the_reference_loss_and_gradients(device, name):
    policy = POLICIES[name]
    metrics, completions = assert_follows_the_formulas("qwen3_vl_moe", device, policy, 3)
    assert metrics["reward_failures"] > 0
    assert any(token in each.tokens for each in completions for token in (IMAGE_TOKEN, VIDEO_TOKEN))
    assert (metrics["clip_ratio"] > 0) == (policy.mini_batches > 1)
    assert (
        0.1 < metrics["rollout_rejected"] < 0.4 if policy.ratio_bounds else "rollout_rejected" not in metrics
    )


@ONE_GPU_PATH
@pytest.mark.usefixtures("shares_any_prefix")
@pytest.mark.parametrize("name", ["default", "token correction"], ids=["routes replayed", "scored twice"])
def test_groups_that_share_their_prompts_have_the_reference_loss_and_gradients(device, name):
    with mock.patch.object(Forest, "of", wraps=Forest.of) as forests:
        assert_follows_the_formulas("qwen3_5_moe", device, POLICIES[name], 7)
    assert forests.called


def test_a_group_stays_in_one_micro_batch_if_its_shared_prompt_lets_it_fit():
    completions = [Completion(torch.ones(10), torch.ones(10), True)] * 4
    prompts = [Sample(torch.ones(length), torch.ones(length)) for length in (30, 90, 300)]
    episodes = [each for prompt in prompts for each in group_episodes(prompt, completions, [1.0] * 4, Grpo())]
    assert list(map(len, split_micro_batches(episodes, None, 250, True))) == [4, 4, 1, 1, 1, 1]
    assert list(map(len, split_micro_batches(episodes, None, 250, False))) == [4, 2, 2, 1, 1, 1, 1]
    assert list(map(len, split_micro_batches(episodes, 5, None, True))) == [5, 5, 2]


def test_equal_rewards_have_no_advantage_and_a_lone_one_has_none_either():
    completions = [Completion(torch.ones(1), torch.ones(1), True)] * 3
    for scores in ([0.1] * 3, [None, 7.0, None], [None] * 3):
        episodes = group_episodes(None, completions, scores, Grpo())
        assert [each.advantage for each in episodes] == [0] * 3
        assert [bool(each.loss_mask) for each in episodes] == [score is not None for score in scores]


@ONE_GPU_PATH
def test_under_lora_the_reference_is_the_model_without_its_adapter(device):
    model, chats, sampled = build("qwen3_vl_moe"), prompt_chats("qwen3_vl_moe"), []
    stock = stock_copy(model)
    step = step_of(
        model, device, Grpo(PolicyTerms(kl_weight=0.1)), method=Lora(("all", "experts"), dropout=0.5)
    )
    stir(step.model)
    metrics = grpo_of(step, sampled=sampled).run(prompt_records(chats)).metrics
    distances = torch.cat(
        [
            stock_log_softmax(stock, one, a.completion.tokens).gather(1, a.completion.tokens.long()[:, None])[
                :, 0
            ]
            - a.completion.log_probs
            for one, group in zip(chats, sampled[0], strict=True)
            for a in group
            if a.reward.score is not None
        ]
    )
    assert metrics["kl"].item() == pytest.approx(
        (distances.exp() - distances - 1).clamp(max=10).mean().item(), rel=1e-3
    )
    assert metrics["rollout_gap"] < 1e-5


@ONE_GPU_PATH
@pytest.mark.parametrize("recompute", ["none", "layer"])
def test_replayed_routing_outlives_a_change_of_the_routers(device, recompute):
    def experts_that_learn(replays):
        model = build("qwen3_moe", num_experts=64)
        step = step_of(model, device, Grpo(PolicyTerms(entropy_weight=0.1)), recompute=recompute)
        gradients, sampled = with_sgd(step), []

        def reverse_routers(_, groups):
            sampled.extend(groups[0])
            for layer in model.model.layers:
                layer.mlp.gate.weight.data.neg_()

        grpo = grpo_of(step, records_routes=replays, generations=2, max_new_tokens=4, stop_tokens=())
        replace(grpo, on_rollout=reverse_routers).run(prompt_records([chat(4)]))
        return set(
            gradients[0]["model.layers.0.mlp.experts.down_proj"]
            .flatten(1)
            .any(1)
            .nonzero()
            .flatten()
            .tolist()
        ), sampled

    learning, sampled = experts_that_learn(True)
    assert learning == {
        int(e) for scored in sampled for e in torch.cat(scored.completion.routes)[:, 0].flatten()
    }
    assert experts_that_learn(False)[0] != learning


@pytest.mark.parametrize("device", [TUNED], indirect=True)
def test_a_graph_of_the_layers_takes_each_batchs_own_routes(device):
    def norms(cuda_graphs):
        model = wide_model("qwen3_vl_moe", torch.bfloat16)
        step = step_of(model, device, Grpo(), cuda_graphs=cuda_graphs, learning_rate=0.0)
        grpo = grpo_of(step, records_routes=True, size=2)
        found = [
            grpo.run(prompt_records(prompt_chats("qwen3_vl_moe", step=n), n)).grad_norm.item() for n in (1, 2)
        ]
        assert not cuda_graphs or step.memory.graphs.captured
        return found

    assert norms(True) == pytest.approx(norms(False), rel=1e-4)


@ONE_GPU_PATH
@pytest.mark.parametrize("offload", ["none", "optimizer"])
def test_lending_the_gradients_memory_to_the_decoder_changes_no_update(device, offload, monkeypatch):
    def weights():
        step = step_of(
            build("qwen3_vl_moe"), device, Grpo(), offload=offload, learning_rate=1e-3, adam_epsilon=1e-5
        )
        grpo, sizes = grpo_of(step), []
        step.model.model.language_model.layers[0].register_forward_pre_hook(
            lambda *_: sizes.append(step.optimizer.gradients[0].tensor.untyped_storage().nbytes())
        )
        for number in (1, 2):
            grpo.run(prompt_records(prompt_chats("qwen3_vl_moe", 2), number))
        return step.trained, min(sizes)

    expected, size = weights()
    monkeypatch.setattr(decoder_module, "available_memory", lambda _: 0)
    actual, freed_size = weights()
    assert size > freed_size == 0
    assert_tensors_match(actual, expected)


@ONE_GPU_PATH
@pytest.mark.parametrize("family", ["qwen3_vl_moe", "qwen3_5_moe"])
@pytest.mark.parametrize("rows", [1, 4])
def test_training_on_text_after_generating_with_images_is_as_on_a_fresh_model(device, family, rows):
    def gradients(generates):
        step = step_of(build(family), device, None)
        with step.decoding():
            step.decoder().generate(prompts_of(prompt_chats(family, 4 * generates)), GenerationParams(5))
        step.accumulate([pack([chat(11, seed=seed) for seed in range(rows)], step.model.config)])
        return step.gradients()

    assert_tensors_match(gradients(True), gradients(False), 1e-6)


def episodes_with_media_ids(family):
    tokens = torch.tensor([7, IMAGE_TOKEN, IMAGE_TOKEN, MARKERS.start, VIDEO_TOKEN, 9], dtype=torch.int32)
    chats = prompt_chats(family)
    completions = [Completion(tokens.roll(n)[: 2 + n], torch.zeros(2 + n), True) for n in range(len(chats))]
    return chats, [
        Episode(sample_of(one), each, 1.0, torch.ones(len(each.tokens), dtype=torch.bool))
        for one, each in zip(chats, completions, strict=True)
    ]


@ONE_GPU_PATH
@pytest.mark.parametrize("family", ["qwen3_vl", "qwen3_5_moe"])
def test_media_come_from_the_prompt_alone_however_completions_are_shuffled_and_split(device, family):
    model, (chats, episodes) = build(family), episodes_with_media_ids(family)
    stock, step = stock_copy(model), step_of(model, device, Grpo())
    tokens = [each.completion.tokens.long() for each in episodes]
    expected = [
        stock_log_softmax(stock, one, ids).gather(1, ids[:, None])[:, 0]
        for one, ids in zip(chats, tokens, strict=True)
    ]
    for split in ([[0, 1, 2, 3, 4]], [[3, 1], [4], [2, 0]]):
        found = step.log_probs(
            [pack_episodes([episodes[i] for i in part], model.config) for part in split], 1.0
        )
        wanted = torch.cat([expected[i] for part in split for i in part])
        torch.testing.assert_close(torch.cat(found).cpu().double(), wanted, atol=2e-5, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def test_log_probabilities_and_gradients_do_not_depend_on_the_batch_or_the_mode(device, dtype):
    """In bf16 another batch may take another kernel, whose rounding differs."""
    family, policy, is_exact = "qwen3_vl_moe", Grpo(temperature=0.7), dtype == torch.float32
    model = wide_model(family, dtype)
    # Under another trainer, a sampled media token would stand for media.
    model.lm_head.weight.data[MARKERS.start :] = 0
    patched = accelerated(cast_weights(copy.deepcopy(model), dtype), device).eval()
    step = step_of(model, device, policy, precision="fp32" if is_exact else "bf16", cuda_graphs=False)
    chats = prompt_chats(family, 4)
    with step.decoding():
        groups = step.decoder().generate(
            prompts_of(chats), GenerationParams(24, sampling=Sampling(0.7, top_k=20))
        )
    episodes = [
        Episode(sample_of(one), each, 0.0, torch.ones(24, dtype=torch.bool))
        for one, (each,) in zip(chats, groups, strict=True)
    ]
    whole, singles = (
        [pack_episodes(episodes, model.config)],
        [pack_episodes([each], model.config) for each in episodes],
    )
    old, signed = (
        step.log_probs(whole, 0.7)[0].cpu(),
        torch.randn(96, generator=torch.Generator().manual_seed(0)),
    )

    extended = [
        replace(
            one,
            input_ids=(ids := torch.cat([one.input_ids, e.completion.tokens])),
            labels=ids,
        )
        for one, e in zip(chats, episodes, strict=True)
    ]
    left = patched(**on(device, without(padded(extended, "left"), "labels")), temperature=0.7).log_probs[
        :, -25:-1
    ]
    others = (
        torch.cat(step.log_probs(singles, 0.7)),
        left.flatten(),
        torch.cat([e.completion.log_probs for e in episodes]),
    )
    for other in others:
        assert (other.cpu() - old).abs().mean() < (1e-5 if is_exact else 2e-2)

    def gradients(batches):
        parts = zip(batches, old.chunk(len(batches)), signed.chunk(len(batches)), strict=True)
        known = [
            replace(
                batch,
                experience=Experience(
                    torch.arange(len(part) + 1).int(), signs, part, torch.ones_like(part), part
                ),
            )
            for batch, part, signs in parts
        ]
        loss = step.accumulate(known)[0]
        # With a ratio of 1, the loss is the sum of the weights.
        assert loss.item() == pytest.approx(-signed.sum().item(), abs=1e-3 if is_exact else 0.5)
        found = torch.cat([each.flatten() for each in step.gradients().values()])
        step.optimizer.discard_gradients()
        return {"all": found}

    assert_tensors_match(gradients(singles), gradients(whole), FP32_BOUND if is_exact else 3e-2)
