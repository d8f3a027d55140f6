"""Normalises the forms in which trainers give masks, labels and dummy images."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tigon.errors import TigonError
from tigon.models.batch import IGNORED_LABEL, Media, PackedBatch, pack_tokens
from tigon.ops import Selection
from tigon.ops.library import kernels


def numbered_samples(mask: Tensor, shape: torch.Size) -> Tensor:
    """Turns a [rows, 1, queries, keys] mask into one that numbers each row's samples, with 0 for padding."""
    rows, width = shape
    if mask.shape not in ((rows, 1, width, width), (1, 1, width, width)):
        raise TigonError(
            f"attention_mask has shape {list(mask.shape)}, but must be {list(shape)} or "
            f"{[rows, 1, width, width]}."
        )
    # As in transformers, floats are added to the scores.
    sees = mask[:, 0] == 0 if mask.is_floating_point() else mask[:, 0] != 0
    causal = torch.ones(width, width, dtype=torch.bool, device=mask.device).tril()
    # transformers lets padding on the left see everything, which keeps its softmax finite.
    is_real = sees.diagonal(dim1=1, dim2=2) & ~(sees.all(2) & ~causal[:, -1])
    numbers = (sees.byte().argmax(2) + 1) * is_real
    expected = (numbers[:, :, None] == numbers[:, None, :]) & causal
    is_plain = ((sees == expected).all(2) | ~is_real).all()
    if mask.is_floating_point():
        is_plain &= (sees | (mask[:, 0] <= -1e4)).all()
    numbers = numbers.cpu()
    if not is_plain or any(row[row > 0].diff().lt(0).any() for row in numbers):
        raise TigonError(
            "A 4-D attention_mask must be causal within samples that follow one another, with no bias and "
            "nothing seen across them. For any other, use the stock model."
        )
    return numbers.expand(shape)


def widened_labels(labels: Tensor, kept: int | Tensor, shape: torch.Size, *, are_shifted: bool) -> Tensor:
    """Puts labels that were cut to match `logits_to_keep` back at their positions among all tokens."""
    if labels.shape == shape or (isinstance(kept, int) and not kept):
        return labels
    columns = torch.arange(shape[1], device="cpu")
    positions = columns[-kept:] if isinstance(kept, int) else columns[kept.cpu()]
    if labels.shape != (shape[0], len(positions)):
        raise TigonError(
            f"The labels have shape {list(labels.shape)}, but must be {list(shape)} as the input is, or "
            f"{[shape[0], len(positions)]} as logits_to_keep leaves it."
        )
    # Each kept position predicts the label of the next one that is kept.
    positions, labels = (positions, labels) if are_shifted else (positions[:-1] + 1, labels[:, 1:])
    whole = labels.new_full((shape[0], shape[1] + 1), IGNORED_LABEL)
    whole[:, positions] = labels
    return whole[:, :-1]


def next_labels(labels: Tensor, real: Tensor, lengths: list[int]) -> Tensor:
    """What each real token predicts. The mask may hide that label, where the end token also pads."""
    pad = torch.nn.functional.pad
    precedes_padding = pad(real[1:], (0, 1), value=-1) != real + 1
    next_in_row = pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL).flatten()[real]
    return torch.where(precedes_padding, next_in_row, kernels.shift_labels(labels.flatten()[real], lengths))


def hides_all_media(ids: Tensor, real: Tensor, config: Any) -> bool:
    """Whether every media token is masked. LLaMA-Factory adds such an image to make ranks run the tower."""
    if not hasattr(config, "vision_config"):
        return False
    is_media = (ids == config.image_token_id) | (ids == config.video_token_id)
    return bool(is_media.any() and not is_media[real].any())


def with_blank_image(batch: PackedBatch, config: Any) -> PackedBatch:
    """Adds the smallest possible image, which no token sees."""
    vision = config.vision_config
    side, width = vision.spatial_merge_size, vision.in_channels * vision.temporal_patch_size
    with torch.device("cpu"):
        blank = Media(torch.zeros(side**2, width * vision.patch_size**2), torch.tensor([[1, side, side]]))
        return with_unseen_media(batch, torch.tensor([config.image_token_id]), blank, config)


def with_unseen_media(batch: PackedBatch, ids: Tensor, media: Media, config: Any) -> PackedBatch:
    """Adds media whose features no token takes, so that the tower runs and gets gradients of zero."""
    whole = pack_tokens(ids, [len(ids)], None, media, config)
    if whole.features is None:
        return batch
    nowhere = (torch.full_like(each, -1) for each in (batch.token_ids, whole.features.inverse))
    return replace(batch, patches=whole.patches, features=Selection(*nowhere))
