"""One step of GRPO: a rollout with the current weights, its rewards, and the updates on it.

Every rank decodes different prompts. Ranks that share micro-batches then pool their completions.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

import torch
from torch import Tensor

from tigon.data.batching.prompts import PromptRecord
from tigon.engine.step import StepResult, TrainingStep
from tigon.generate.generator import Generator, ScoredCompletion
from tigon.generate.metrics import completion_metrics, pooled_means, report_reward_errors, reward_errors
from tigon.generate.requests import GenerationParams
from tigon.metrics.flops import Work
from tigon.models.batch import PackedBatch
from tigon.objectives.grpo import Grpo
from tigon.rl.advantages import (
    Episode,
    build_experience,
    correct_for_rollout,
    group_episodes,
    loss_divisor,
    pack_episodes,
    split_micro_batches,
)
from tigon.rl.reward_failures import FailureStreak
from tigon.runtime.host_group import HostGroup

OnRollout = Callable[[Sequence[PromptRecord], Sequence[Sequence[ScoredCompletion]]], None]


@dataclass(frozen=True)
class GrpoStep:
    """Wraps a `TrainingStep` so that it takes prompts in place of micro-batches."""

    step: TrainingStep
    generator: Generator
    params: GenerationParams
    host_group: HostGroup
    # These limit a micro-batch. One with a single completion may exceed `max_tokens`.
    max_completions: int | None
    max_tokens: int | None
    say: Callable[[str], None]
    on_rollout: OnRollout | None = None  # It gets this rank's prompts and their groups, before any update.
    failures: FailureStreak | None = None

    def run(
        self, prompts: Sequence[PromptRecord], lr_factor: float = 1.0, *, waits_for_update: bool = True
    ) -> StepResult:
        """Completes the prompts and trains on them. Ranks that share micro-batches pass the same prompts."""
        with self.step.tower_cache.keeping():
            return self._run(prompts, lr_factor, waits_for_update)

    def wait_for_update(self) -> None:
        self.step.wait_for_update()

    def _run(self, prompts: Sequence[PromptRecord], lr_factor: float, waits_for_update: bool) -> StepResult:
        step, settings = self.step, self._settings
        rank, ranks = step.mesh.index("context"), step.mesh.layout.context
        local_prompts = prompts[rank::ranks]
        groups = self.generator.generate(local_prompts, self.params, step.settings.seed)
        if self.on_rollout:
            self.on_rollout(local_prompts, groups)
        gathered = self.host_group.gather(
            (
                _rollout_metrics(groups),
                reward_errors(local_prompts, groups),
                [p.number for p in local_prompts],
            )
        )
        metrics, errors, numbers = zip(*gathered, strict=True)
        means, all_errors = pooled_means(metrics), list(chain(*errors))
        report_reward_errors(all_errors, self.say)
        if self.failures:
            self.failures.add(means["reward_failures"], all_errors)

        groups_by_rank = step.mesh.gather_over_context(groups)
        global_prompts = 1 + max(chain(*numbers), default=0)
        mini_batches: list[list[Episode]] = [[] for _ in range(settings.mini_batches)]
        for index, prompt in enumerate(prompts):
            group = groups_by_rank[index % ranks][index // ranks]
            completions, scores = [each.completion for each in group], [each.reward.score for each in group]
            episodes = group_episodes(prompt.sample, completions, scores, settings)
            mini_batches[prompt.number * settings.mini_batches // global_prompts] += episodes
        updates, correction_metrics = self._prepare_updates(mini_batches)
        results = [
            step.run(batches, lr_factor, waits_for_update=False) for batches in updates * settings.iterations
        ]
        if waits_for_update:
            step.wait_for_update()
        return _merge_results(results or [step.run([])], len(updates), means | correction_metrics)

    @property
    def _settings(self) -> Grpo:
        assert isinstance(self.step.objective, Grpo)
        return self.step.objective

    def _prepare_updates(
        self, mini_batches: Sequence[Sequence[Episode]]
    ) -> tuple[list[list[PackedBatch]], dict[str, float]]:
        """Returns each update's micro-batches, and metrics. Mini-batches empty on all ranks are dropped."""
        step, settings = self.step, self._settings
        limits, shares = (self.max_completions, self.max_tokens), step.settings.share_prefixes
        splits = [list(split_micro_batches(each, *limits, shares)) for each in mini_batches]
        pack = partial(
            pack_episodes,
            config=step.model.config,
            share_prefixes=shares,
            pins=step.mesh.device.type == "cuda",
        )
        packed = [[step.pinned(pack(each)) for each in split] for split in splits]
        episodes = list(chain(*mini_batches))
        scored_tokens = sum(int(episode.loss_mask.sum()) for episode in episodes)
        corrections = []
        if settings.needs_old_log_probs:
            by_batch = step.log_probs(list(chain(*packed)), settings.temperature)
            lengths = [len(episode.loss_mask) for episode in episodes]
            by_episode = torch.cat(by_batch).cpu().split(lengths) if episodes else ()
            for episode, log_probs in zip(episodes, by_episode, strict=True):
                episode.old_log_probs = log_probs
                corrections.append(correct_for_rollout(episode, settings))

        local = [
            sum(total for total, _ in corrections),
            sum(count for _, count in corrections),
            scored_tokens,
            sum(int(episode.loss_mask.sum()) for episode in episodes),
            *map(len, mini_batches),
            *(loss_divisor(each, settings) for each in mini_batches),
        ]
        # Ranks that share micro-batches hold the same episodes, so only the first of them counts.
        gathered = self.host_group.gather(local if step.mesh.index("context") == 0 else [0] * len(local))
        total, count, scored_tokens, kept_tokens, *rest = map(sum, zip(*gathered, strict=True))
        mean_correction = total / count if count else 1.0
        normalizer = mean_correction if settings.normalizes_correction else 1.0
        sizes, divisors = rest[: len(splits)], rest[len(splits) :]
        updates = [
            [
                replace(batch, experience=step.pinned(build_experience(each, settings, divisor, normalizer)))
                for batch, each in zip(batches, split, strict=True)
            ]
            for batches, split, size, divisor in zip(packed, splits, sizes, divisors, strict=True)
            if size
        ]
        metrics = {"rollout_correction": mean_correction} if count else {}
        if settings.ratio_bounds and scored_tokens:
            metrics["rollout_rejected"] = 1 - kept_tokens / scored_tokens
        return updates, metrics


def _rollout_metrics(groups: Sequence[Sequence[ScoredCompletion]]) -> dict[str, list[float]]:
    scores = ([each.reward.score for each in group if each.reward.score is not None] for group in groups)
    deviations = [statistics.stdev(each) for each in scores if len(each) > 1]
    spread = {"reward_std": deviations, "uniform_groups": [float(not each) for each in deviations]}
    return completion_metrics(list(chain(*groups))) | spread


def _merge_results(
    results: Sequence[StepResult], updates_per_iteration: int, host_metrics: dict[str, float]
) -> StepResult:
    """Averages the updates whose gradient was finite. Tokens count once, however often they are trained."""
    norms = torch.stack([result.grad_norm for result in results])
    is_finite = norms.isfinite()

    def mean(values: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(values)).where(is_finite, 0).sum() / is_finite.sum()

    zero = torch.zeros_like(results[0].loss)
    names = dict.fromkeys(name for result in results for name in result.metrics)
    on_device = torch.tensor(list(host_metrics.values())).to(zero.device, non_blocking=True)
    metrics = dict(zip(host_metrics, on_device, strict=True))
    metrics |= {name: mean([result.metrics.get(name, zero) for result in results]) for name in names}
    if len(results) > 1:
        metrics["skipped_updates"] = (~is_finite).sum().float()
    first_iteration = results[:updates_per_iteration]
    work = Work(*map(sum, zip(Work(), *(result.work for result in first_iteration), strict=True)))
    work = work._replace(flops=sum(result.work.flops for result in results))
    return StepResult(mean([result.loss for result in results]), mean(list(norms)), zero, metrics, work)
