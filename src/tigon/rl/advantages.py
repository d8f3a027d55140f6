"""Turns scored completions into micro-batches, with their advantages, corrections and token weights."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tigon.generate.requests import Completion
from tigon.models.batch import IGNORED_LABEL, PackedBatch, Sample
from tigon.models.prefixes import pack_for_training
from tigon.objectives.grpo import Grpo
from tigon.ops.policy import Experience

_STD_EPSILON = 1e-6
_MAX_LOG_RATIO = 20
# A repeat of a shared prompt takes memory only in the mixers, which hold at most this share of a row's.
_REPEAT_COST = 1 / 3


@dataclass
class Episode:
    """One completion of a prompt, with what the loss needs to know about it."""

    prompt: Sample
    completion: Completion
    advantage: float
    loss_mask: Tensor  # bool, for each token of the completion
    old_log_probs: Tensor | None = None  # From a training pass before the step's first update.
    corrections: Tensor | None = None  # The importance weights from `correct_for_rollout`.

    @property
    def tokens(self) -> int:
        return len(self.prompt.input_ids) + len(self.completion.tokens)


def group_episodes(
    prompt: Sample, completions: Sequence[Completion], scores: Sequence[float | None], settings: Grpo
) -> list[Episode]:
    """Returns a group's episodes, whose advantages are their scores relative to the group's.

    A completion without a score counts in neither the group's mean nor the loss.
    """
    valid = [score for score in scores if score is not None]
    mean = statistics.mean(valid) if valid else 0.0  # It is exact, so equal scores have no advantage.
    scale = statistics.stdev(valid) + _STD_EPSILON if settings.scales_rewards and len(valid) > 1 else 1.0
    return [
        Episode(
            prompt,
            each,
            0.0 if score is None else (score - mean) / scale,
            torch.full((len(each.tokens),), score is not None),
        )
        for each, score in zip(completions, scores, strict=True)
    ]


def correct_for_rollout(episode: Episode, settings: Grpo) -> tuple[float, int]:
    """Corrects for the mismatch between the rollout's log-probabilities and the training pass's.

    It masks the tokens whose ratio is out of bounds and sets truncated importance weights. It returns the sum
    and the number of those weights.
    """
    assert episode.old_log_probs is not None
    mask, token_log_ratios = episode.loss_mask, episode.old_log_probs - episode.completion.log_probs
    if bounds := settings.ratio_bounds:
        ratios = (-token_log_ratios).exp()
        episode.loss_mask = mask & (ratios >= bounds[0]) & (ratios <= bounds[1])
    if settings.correction == "none":
        return 0.0, 0
    log_ratios = token_log_ratios.sum()[None] if settings.correction == "sequence" else token_log_ratios
    weights = log_ratios.clamp(-_MAX_LOG_RATIO, _MAX_LOG_RATIO).exp().clamp_max(settings.correction_cap)
    episode.corrections = weights.expand(len(token_log_ratios))
    return (float(weights.sum()), len(weights)) if mask.any() else (0.0, 0)


def loss_divisor(episodes: Sequence[Episode], settings: Grpo) -> int:
    """Counts the tokens or the sequences, among these episodes, that a mini-batch's loss averages over."""
    counts = [int(episode.loss_mask.sum()) for episode in episodes]
    return sum(map(bool, counts)) if settings.means_by_sequence else sum(counts)


def split_micro_batches(
    episodes: Sequence[Episode],
    max_episodes: int | None,
    max_tokens: int | None,
    share_prefixes: bool = False,
) -> Iterator[list[Episode]]:
    """Splits the episodes in order. One that exceeds `max_tokens` gets a micro-batch to itself.

    With `share_prefixes`, a group counts as the memory that it then takes, and is split only if it must be.
    """

    def cost(episode: Episode, previous: Episode | None) -> float:
        is_repeat = share_prefixes and previous is not None and previous.prompt is episode.prompt
        return episode.tokens - is_repeat * (1 - _REPEAT_COST) * len(episode.prompt.input_ids)

    def fits(batch: Sequence[Episode]) -> bool:
        tokens = sum(map(cost, batch, [None, *batch]))
        return len(batch) <= (max_episodes or len(batch)) and tokens <= (max_tokens or tokens)

    batch: list[Episode] = []
    for _, members in groupby(episodes, lambda episode: id(episode.prompt)):
        group = list(members)
        # A count of episodes is the user's own micro-batch size, which is filled.
        stays_together = share_prefixes and not max_episodes and fits(group)
        for part in [group] if stays_together else [[episode] for episode in group]:
            if batch and not fits(batch + part):
                yield batch
                batch = []
            batch += part
    if batch:
        yield batch


def pack_episodes(
    episodes: Sequence[Episode], config: PreTrainedConfig, share_prefixes: bool = True, *, pins: bool = False
) -> PackedBatch:
    """Packs each prompt with its completion, and with the rollout's routes if they were recorded."""
    samples = [_as_sample(episode) for episode in episodes]
    recorded = [each.completion.routes for each in episodes if each.completion.routes]
    if not recorded:
        return pack_for_training(samples, config, share_prefixes, pins=pins)
    # Rounding may have routed the same tokens differently in two prompts, and a row replays only one choice.
    changes = (not torch.equal(first[0], second[0]) for first, second in pairwise(recorded))
    batch = pack_for_training(
        samples, config, share_prefixes, list(accumulate(changes, initial=0)), pins=pins
    )
    # A completion's last token was never an input, and nothing depends on its experts.
    unknown = torch.full_like(recorded[0][1][:1], -1)
    routes = torch.cat([part for each in recorded for part in (*each, unknown)])
    forest = batch.boundaries.forest
    return replace(batch, routes=routes if forest is None else routes[forest.first_tokens.index])


def build_experience(
    episodes: Sequence[Episode], settings: Grpo, divisor: int, mean_correction: float
) -> Experience:
    """Returns the inputs of a micro-batch's loss. `divisor` is `loss_divisor` summed over all ranks."""

    def weights(mask: Tensor) -> Tensor:
        return mask / (max(1, divisor) * (max(1, int(mask.sum())) if settings.means_by_sequence else 1))

    old = [each.old_log_probs for each in episodes if each.old_log_probs is not None]
    corrections = [each.corrections for each in episodes if each.corrections is not None]
    return Experience(
        torch.tensor([0, *accumulate(len(each.loss_mask) for each in episodes)], dtype=torch.int32),
        torch.tensor([each.advantage for each in episodes], dtype=torch.float32),
        torch.cat([each.completion.log_probs for each in episodes]),
        torch.cat([weights(each.loss_mask) for each in episodes]),
        torch.cat(old) if old else None,
        torch.cat(corrections) / mean_correction if corrections else None,
    )


def _as_sample(episode: Episode) -> Sample:
    prompt, generated = episode.prompt.input_ids, episode.completion.tokens.long()
    ids = torch.cat([prompt, generated])
    labels = torch.cat([torch.full_like(prompt, IGNORED_LABEL), generated])
    return replace(episode.prompt, input_ids=ids, labels=labels, weights=None, generated=len(generated))
