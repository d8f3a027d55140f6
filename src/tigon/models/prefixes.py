"""Packs samples so that a prefix which several of them have is computed once."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor
from transformers import PreTrainedConfig

from tigon.models.batch import PackedBatch, Sample, pack_samples, pack_without_patches, with_patches
from tigon.ops import Forest, Selection
from tigon.ops.library import kernels

# Sharing adds a few passes over memory to each layer, and rules out CUDA graphs. So it has to spare at least
# this many rows, and this share of them.
_MIN_SHARED_ROWS, _MIN_SHARE = 512, 1 / 8
_FAMILY_STRIDE = 2**32  # No token's key is as large.


class _Frame(NamedTuple):
    """An image, or a frame of a video. The tower sees each one alone."""

    pixels: Tensor
    grid: tuple[int, int, int]
    key: Hashable  # It is equal for equal frames.


def sharing_pays(tokens: int, spared_rows: int) -> bool:
    """Whether a micro-batch of that many tokens shares its prefixes."""
    return spared_rows >= max(1, _MIN_SHARED_ROWS, _MIN_SHARE * tokens)


def pack_for_training(
    samples: Sequence[Sample],
    config: PreTrainedConfig,
    share_prefixes: bool = True,
    families: Sequence[int] | None = None,
    *,
    pins: bool = False,
) -> PackedBatch:
    """Packs samples, with one row for tokens that continue the same tokens and media, where that pays.

    A row with a label belongs to one sample, so the labels keep their order. If `families` gives each sample
    a number, only samples with the same one share rows. `pins` is as in `pack_samples`.
    """
    if not share_prefixes:
        return pack_samples(samples, config, pins=pins)
    batch, frames = pack_without_patches(samples, config), list(_frames_of(samples))
    if len(samples) == 1:
        return _with_frames(batch, samples, frames, config, pins)
    features = [len(frame.pixels) // config.vision_config.spatial_merge_size**2 for frame in frames]
    keys = _keys(batch, frames, features)
    if families is not None:
        keys[batch.boundaries.cu_seqlens[:-1]] += _FAMILY_STRIDE * torch.tensor(families)
    row_of_token = kernels.share_prefixes(keys, batch.sample_lengths, _limits(batch, features))
    if sharing_pays(batch.tokens, batch.tokens - int(row_of_token.max()) - 1):
        batch, frames = _as_forest(
            batch, Forest.of(row_of_token, batch.boundaries.cu_seqlens), frames, features
        )
    return _with_frames(batch, samples, frames, config, pins)


def pack_with_frame_keys(
    samples: Sequence[Sample], config: PreTrainedConfig, *, pins: bool = False
) -> PackedBatch:
    """Packs whole samples, with the keys by which a TowerCache knows their frames."""
    return _with_frames(
        pack_without_patches(samples, config), samples, list(_frames_of(samples)), config, pins
    )


def _with_frames(
    batch: PackedBatch,
    samples: Sequence[Sample],
    frames: Sequence[_Frame],
    config: PreTrainedConfig,
    pins: bool,
) -> PackedBatch:
    grids = torch.tensor([frame.grid for frame in frames])
    batch = with_patches(batch, samples, [frame.pixels for frame in frames], grids, config, pins)
    keys = tuple(frame.key for frame in frames)
    return replace(batch, patches=batch.patches and replace(batch.patches, frame_keys=keys))


def _frames_of(samples: Sequence[Sample]) -> Iterator[_Frame]:
    """Yields the frames in the order of the tower's outputs, which is all images and then all videos."""
    digests: dict[object, bytes] = {}  # A group's samples hold the very same pixels, which are read once.
    images = [(sample.pixel_values, sample.image_grid_thw) for sample in samples]
    for pixels, grids in images + [(sample.pixel_values_videos, sample.video_grid_thw) for sample in samples]:
        if pixels is None or grids is None or not pixels.numel():
            continue
        sides = [(height, width) for count, height, width in grids.tolist() for _ in range(count)]
        for part, side in zip(pixels.split([height * width for height, width in sides]), sides, strict=True):
            if (view := (part.data_ptr(), part.shape, part.stride())) not in digests:
                digests[view] = xxhash.xxh3_128_digest(part.contiguous().view(torch.uint8).numpy().data)
            yield _Frame(part, (1, *side), (digests[view], side))


def _keys(batch: PackedBatch, frames: Sequence[_Frame], features: Sequence[int]) -> Tensor:
    """Returns each token's id, or for media a negative number that stands for its frame and place in that."""
    keys = batch.token_ids.long()
    if batch.features is None:
        return keys
    first_features: dict[object, int] = {}
    equal_features = []
    for frame, count, end in zip(frames, features, accumulate(features), strict=True):
        equal_features.append(first_features.setdefault(frame.key, end - count) + torch.arange(count))
    keys[batch.features.inverse] = -1 - torch.cat(equal_features)
    return keys


def _limits(batch: PackedBatch, features: Sequence[int]) -> list[int]:
    """Returns how many tokens each sample may share: those before its first label, in whole frames."""
    assert batch.targets is not None
    is_own = batch.targets.rows.inverse >= 0
    for tokens in batch.features.inverse.split(list(features)) if batch.features else ():
        is_own[tokens] = is_own[tokens].any()
    return [int(each.cumsum(0).eq(0).sum()) for each in is_own.split(list(batch.sample_lengths))]


def _as_forest(
    batch: PackedBatch, forest: Forest, frames: Sequence[_Frame], features: Sequence[int]
) -> tuple[PackedBatch, list[_Frame]]:
    """Drops the repeats of shared rows from the batch, and the frames that only those would read."""
    assert batch.targets is not None
    kept, is_kept = forest.first_tokens.index, forest.first_tokens.inverse >= 0
    labelled = Selection.of(forest.row_of_token[batch.targets.rows.index], len(kept))
    shared = replace(
        batch,
        token_ids=batch.token_ids[kept],
        positions=batch.positions[:, kept],
        boundaries=replace(batch.boundaries, forest=forest),
        shared_lengths=tuple(int(each.sum()) for each in (~is_kept).split(list(batch.sample_lengths))),
        copies=forest.row_of_token.bincount().float(),
        targets=replace(batch.targets, rows=labelled),
        label_weights=None if batch.label_weights is None else batch.label_weights[kept],
    )
    if batch.features is None:
        return shared, []
    rows = forest.first_tokens.inverse[batch.features.inverse]
    read = [frame for frame, each in zip(frames, rows.split(list(features)), strict=True) if each[0] >= 0]
    return replace(shared, features=Selection.of(rows[rows >= 0], len(kept)).reversed()), read
