"""A step of GRPO: completions from the weights as they are, their rewards, and the updates on them.

Every rank decodes prompts of its own. Ranks that share micro-batches then pool their completions.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import torch
from torch import Tensor

from tigon.config.step_settings import Policy
from tigon.data.batching.prompts import Asked
from tigon.engine.step import StepResult, TrainingStep
from tigon.generate.generator import Answer, Generator, faults_of, figures_of, pooled_means, report_faults
from tigon.generate.requests import Decoding
from tigon.metrics.flops import Work
from tigon.models.batch import PackedBatch
from tigon.rl.advantages import (
    Episode,
    correct,
    divisor_of,
    episodes_of,
    experience_of,
    in_micro_batches,
    pack_episodes,
)
from tigon.rl.reward_failures import FailureStreak
from tigon.runtime.host_group import HostGroup

Watch = Callable[[Sequence[Asked], Sequence[Sequence[Answer]]], None]


@dataclass(frozen=True)
class Grpo:
    """A micro-batch has at most so many completions, and so many tokens unless it has only one."""

    step: TrainingStep
    answerer: Generator
    how: Decoding
    host_group: HostGroup
    most_completions: int | None
    most_tokens: int | None
    say: Callable[[str], None]
    watch: Watch | None = None
    streak: FailureStreak | None = None

    def run(
        self, asked: Sequence[Asked], lr_factor: float = 1.0, *, waits_for_update: bool = True
    ) -> StepResult:
        """The ranks that share micro-batches give the same prompts."""
        step, policy = self.step, self._policy
        place, places = step.sharing
        own = asked[place::places]
        answers = self.answerer.answer(own, self.how, step.settings.seed)
        if self.watch:
            self.watch(own, answers)
        told = self.host_group.gather(
            (_figures(answers), faults_of(own, answers), [each.number for each in own])
        )
        figures, faults, numbers = zip(*told, strict=True)
        means, all_faults = pooled_means(figures), list(chain(*faults))
        report_faults(all_faults, self.say)
        if self.streak:
            self.streak.add(means["reward_failures"], all_faults)

        shared = step.among_sharers(answers)
        prompts = 1 + max(chain(*numbers), default=0)
        mini_batches: list[list[Episode]] = [[] for _ in range(policy.mini_batches)]
        for index, each in enumerate(asked):
            group = shared[index % places][index // places]
            completions, scores = [a.completion for a in group], [a.verdict.score for a in group]
            episodes = episodes_of(each.sample, completions, scores, policy)
            mini_batches[each.number * policy.mini_batches // prompts] += episodes
        updates, more = self._prepare(mini_batches)
        results = [
            step.run(batches, lr_factor, waits_for_update=False) for batches in updates * policy.iterations
        ]
        if waits_for_update:
            step.wait_for_update()
        return _summary(results or [step.run([])], len(updates), means | more)

    def wait_for_update(self) -> None:
        self.step.wait_for_update()

    @property
    def _policy(self) -> Policy:
        assert self.step.settings.policy
        return self.step.settings.policy

    def _prepare(
        self, mini_batches: Sequence[Sequence[Episode]]
    ) -> tuple[list[list[PackedBatch]], dict[str, float]]:
        """Each update's micro-batches, and figures to log. A mini-batch that no rank has is left out."""
        step, policy = self.step, self._policy
        parts = [
            list(in_micro_batches(each, self.most_completions, self.most_tokens)) for each in mini_batches
        ]
        packed = [[step.pinned(pack_episodes(each, step.model.config)) for each in part] for part in parts]
        every = list(chain(*mini_batches))
        scored = sum(int(episode.counts.sum()) for episode in every)
        corrections = []
        if policy.needs_old:
            found = step.log_probs(list(chain(*packed)), policy.temperature)
            old = torch.cat(found).cpu().split([len(each.counts) for each in every]) if every else ()
            for episode, log_probs in zip(every, old, strict=True):
                episode.old = log_probs
                corrections.append(correct(episode, policy))

        own = [
            sum(total for total, _ in corrections),
            sum(count for _, count in corrections),
            scored,
            sum(int(episode.counts.sum()) for episode in every),
            *map(len, mini_batches),
            *(divisor_of(each, policy) for each in mini_batches),
        ]
        told = self.host_group.gather(own if step.sharing[0] == 0 else [0] * len(own))
        total, count, scored, kept, *rest = map(sum, zip(*told, strict=True))
        mean = total / count if count else 1.0
        divided_by = mean if policy.normalizes_correction else 1.0
        sizes, divisors = rest[: len(parts)], rest[len(parts) :]
        updates = [
            [
                replace(batch, experience=step.pinned(experience_of(episodes, policy, divisor, divided_by)))
                for batch, episodes in zip(batches, part, strict=True)
            ]
            for batches, part, size, divisor in zip(packed, parts, sizes, divisors, strict=True)
            if size
        ]
        figures = {"rollout_correction": mean} if count else {}
        return updates, figures | (
            {"rollout_rejected": 1 - kept / scored} if policy.ratio_bounds and scored else {}
        )


def _figures(groups: Sequence[Sequence[Answer]]) -> dict[str, list[float]]:
    scores = ([a.verdict.score for a in group if a.verdict.score is not None] for group in groups)
    deviations = [statistics.stdev(each) for each in scores if len(each) > 1]
    spread = {"reward_std": deviations, "uniform_groups": [float(not each) for each in deviations]}
    return figures_of(list(chain(*groups))) | spread


def _summary(results: Sequence[StepResult], first_pass: int, figures: dict[str, float]) -> StepResult:
    """Means over the updates whose gradient was finite. Tokens count once, however often they train."""
    norms = torch.stack([result.grad_norm for result in results])
    is_finite = norms.isfinite()

    def mean(values: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(values)).where(is_finite, 0).sum() / is_finite.sum()

    zero = torch.zeros_like(results[0].loss)
    names = dict.fromkeys(name for result in results for name in result.metrics)
    metrics = dict(
        zip(figures, torch.tensor(list(figures.values())).to(zero.device, non_blocking=True), strict=True)
    )
    metrics |= {name: mean([result.metrics.get(name, zero) for result in results]) for name in names}
    if len(results) > 1:
        metrics["skipped_updates"] = (~is_finite).sum().float()
    work = Work(*map(sum, zip(Work(), *(result.work for result in results[:first_pass]), strict=True)))
    work = work._replace(flops=sum(result.work.flops for result in results))
    return StepResult(mean([result.loss for result in results]), mean(list(norms)), zero, metrics, work)
