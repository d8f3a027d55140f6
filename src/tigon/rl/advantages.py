"""Scored completions as the micro-batches of an update: advantages, corrections and each token's weight."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tigon.config.step_settings import Policy
from tigon.generate.requests import Completion
from tigon.models.batch import IGNORED_LABEL, PackedBatch, Sample, pack_samples
from tigon.ops.policy import Experience

_LEAST_DEVIATION = 1e-6
_MOST_LOG_RATIO = 20


@dataclass
class Episode:
    """One completion, and what becomes known of it."""

    prompt: Sample
    completion: Completion
    advantage: float
    counts: Tensor  # bool: the tokens that take part in the loss
    old: Tensor | None = None
    corrections: Tensor | None = None

    @property
    def tokens(self) -> int:
        return len(self.prompt.input_ids) + len(self.completion.tokens)


def episodes_of(
    prompt: Sample, completions: Sequence[Completion], scores: Sequence[float | None], policy: Policy
) -> list[Episode]:
    """A completion without a score is in neither its group's mean nor the loss."""
    known = [score for score in scores if score is not None]
    mean = statistics.mean(known) if known else 0.0  # It is exact, so equal scores have no advantage.
    scale = statistics.stdev(known) + _LEAST_DEVIATION if policy.scales_rewards and len(known) > 1 else 1.0
    return [
        Episode(
            prompt,
            each,
            0.0 if score is None else (score - mean) / scale,
            torch.full((len(each.tokens),), score is not None),
        )
        for each, score in zip(completions, scores, strict=True)
    ]


def correct(episode: Episode, policy: Policy) -> tuple[float, int]:
    """For the gap between the rollout and the training pass. Returns its corrections' sum and number."""
    assert episode.old is not None
    counted, gaps = episode.counts, episode.old - episode.completion.log_probs
    if bounds := policy.ratio_bounds:
        ratios = (-gaps).exp()
        episode.counts = counted & (ratios >= bounds[0]) & (ratios <= bounds[1])
    if policy.correction == "none":
        return 0.0, 0
    by_sequence = policy.correction == "sequence"
    log_ratios = gaps.sum()[None] if by_sequence else gaps
    weights = log_ratios.clamp(-_MOST_LOG_RATIO, _MOST_LOG_RATIO).exp().clamp_max(policy.correction_cap)
    episode.corrections = weights.expand(len(gaps))
    return (float(weights.sum()), len(weights)) if counted.any() else (0.0, 0)


def divisor_of(episodes: Sequence[Episode], policy: Policy) -> int:
    """Their part of what a mini-batch's loss is divided by."""
    counts = [int(episode.counts.sum()) for episode in episodes]
    return sum(map(bool, counts)) if policy.means_by_sequence else sum(counts)


def in_micro_batches(
    episodes: Sequence[Episode], most: int | None, most_tokens: int | None
) -> Iterator[list[Episode]]:
    taken: list[Episode] = []
    tokens = 0
    for episode in episodes:
        if taken and (len(taken) == most or (most_tokens and tokens + episode.tokens > most_tokens)):
            yield taken
            taken, tokens = [], 0
        taken.append(episode)
        tokens += episode.tokens
    if taken:
        yield taken


def pack_episodes(episodes: Sequence[Episode], config: PreTrainedConfig) -> PackedBatch:
    batch = pack_samples([_as_sample(episode) for episode in episodes], config)
    recorded = [each.completion.routes for each in episodes if each.completion.routes]
    if not recorded:
        return batch
    # A completion's last token was never an input, and nothing depends on its experts.
    unknown = torch.full_like(recorded[0][1][:1], -1)
    return replace(batch, routes=torch.cat([part for routes in recorded for part in (*routes, unknown)]))


def experience_of(
    episodes: Sequence[Episode], policy: Policy, divisor: int, mean_correction: float
) -> Experience:
    def weights(counts: Tensor) -> Tensor:
        return counts / (max(1, divisor) * (max(1, int(counts.sum())) if policy.means_by_sequence else 1))

    old = [each.old for each in episodes if each.old is not None]
    corrections = [each.corrections for each in episodes if each.corrections is not None]
    return Experience(
        torch.tensor([0, *accumulate(len(each.counts) for each in episodes)], dtype=torch.int32),
        torch.tensor([each.advantage for each in episodes], dtype=torch.float32),
        torch.cat([each.completion.log_probs for each in episodes]),
        torch.cat([weights(each.counts) for each in episodes]),
        torch.cat(old) if old else None,
        torch.cat(corrections) / mean_correction if corrections else None,
    )


def _as_sample(episode: Episode) -> Sample:
    prompt, drawn = episode.prompt.input_ids, episode.completion.tokens.long()
    ids, labels = torch.cat([prompt, drawn]), torch.cat([torch.full_like(prompt, IGNORED_LABEL), drawn])
    return replace(episode.prompt, input_ids=ids, labels=labels, weights=None, drawn=len(drawn))
