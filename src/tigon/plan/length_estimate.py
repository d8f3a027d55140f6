"""The lengths that `tigon plan` goes by: those of the config's data, or else assumed ones."""

from itertools import islice
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedConfig

from tigon.checkpoint.starting_point import StartingPoint
from tigon.config.schema import TrainConfig
from tigon.data.batching.windows import CHECKED_ROWS, InMemoryEpochs, SampleOrder, rows_of
from tigon.data.form import DataForm
from tigon.data.mock import mock_shape
from tigon.data.readers.sources import sources_of
from tigon.data.splits import open_splits
from tigon.errors import TigonError
from tigon.models.families import spec_of
from tigon.objectives.registry import objective_of
from tigon.plan.lengths import Lengths
from tigon.plan.shapes import BatchShape

_MARKERS = 2  # The tokens around each image.
_MAX_TOKENS = 2**24  # The planner counts a micro-batch's pairs of tokens in 64 bits.


class LengthEstimate(NamedTuple):
    """The lengths to plan with, and what the report says of them."""

    lengths: Lengths
    source: str  # Where they come from, in words.
    caveat: str | None = None
    epoch_items: int | None = None  # The batch items in an epoch, if the data was counted.


def estimate_lengths(
    config: TrainConfig, model: PreTrainedConfig, tokens: int | None, images: int | None
) -> LengthEstimate:
    """Reads a part of the data, unless a sample's `tokens` or `images` are given or reading fails."""
    if config.is_mock and tokens is None and images is None:
        shape = mock_shape(model, config.cutoff_len, config.image_max_pixels)
        batch = BatchShape.of(shape.labelled, [shape.tokens], shape.image_patches)
        return LengthEstimate(Lengths([batch]), f"mock samples of {shape.tokens:,} tokens")
    if tokens is not None or images is not None:
        return assume_lengths(config, model, tokens, images)
    try:
        return _read(config)
    except (TigonError, OSError) as error:
        assumed = assume_lengths(config, model, None, None)
        first, *details = str(error).splitlines()
        cause = " ".join([first, *map(str.strip, details[: first.endswith(":")])]).rstrip(".")
        return assumed._replace(caveat=f"The data was not read: {cause}. Or give --tokens and --images.")


def assume_lengths(
    config: TrainConfig, model: PreTrainedConfig, tokens: int | None, images: int | None
) -> LengthEstimate:
    """Assumes samples as long as allowed, with a loss on all text. A chat has one full-size image."""
    objective, vision = objective_of(config), spec_of(model).vision_config(model)
    tokens = tokens or config.cutoff_len
    if tokens > config.cutoff_len:
        raise TigonError(f"--tokens {tokens} is above cutoff_len ({config.cutoff_len}). Raise that too.")
    if tokens > _MAX_TOKENS:
        raise TigonError(
            f"Samples of {tokens:,} tokens are too long to plan. Give their real length as --tokens."
        )
    if images and not vision:
        raise TigonError(f"--images {images}: {config.model_name_or_path} reads only text.")
    images = int(bool(vision) and objective.data_form is not DataForm.DOCUMENT) if images is None else images
    image_tokens, patches_per_token = 0, vision.spatial_merge_size**2 if vision else 0
    if vision and images:
        image_tokens = min(
            config.image_max_pixels // (vision.patch_size**2 * patches_per_token),
            tokens // (2 * images) - _MARKERS,
        )
        if image_tokens < 1:
            raise TigonError(f"A sample of {tokens} tokens is too short for {images} images. Lower --images.")
    samples = config.cutoff_len // tokens if objective.packs(config) else 1
    if objective.data_form is DataForm.PAIR:
        samples = 2
    labelled = 0 if objective.rolls_out else tokens - images * (image_tokens + _MARKERS)
    batch = BatchShape.of(
        samples * labelled, [tokens] * samples, [image_tokens * patches_per_token] * (images * samples)
    )
    media = f", with {images} image{'s' * (images > 1)} of {image_tokens:,}" if images else ""
    return LengthEstimate(
        Lengths([batch]),
        f"assumed: every {'prompt' if objective.rolls_out else 'sample'} has {tokens:,} tokens{media}",
    )


def _read(config: TrainConfig) -> LengthEstimate:
    """Encodes a part of the training rows. It writes no cache, and fetches no dataset."""
    sources = sources_of(config)
    if remote := next((source for source in sources if source.hub), None):
        raise TigonError(f"{remote.name} is on the hub")
    start = StartingPoint(config, objective_of(config).data_form)
    config = start.config
    encoder = start.make_encoder()
    split = open_splits(config.model_copy(update={"eval_dataset": None}), sources, encoder)["train"]
    if (dataset := split.dataset) is None:
        rows = list(islice(split.rows(), CHECKED_ROWS))
    else:
        rows = rows_of(
            dataset, sorted(np.random.default_rng(0).permutation(len(dataset))[:CHECKED_ROWS].tolist())
        )
    capacity = config.cutoff_len if objective_of(config).packs(config) else None
    read = InMemoryEpochs(rows, SampleOrder(capacity, None, config.preprocessing_num_workers or 1))
    read.stats.require_usable_rows(config.max_bad_share)
    vision = spec_of(start.model_config).vision_config(start.model_config)
    merge = vision.spatial_merge_size if encoder.media else 0
    lengths = Lengths.of(read.checked, merge**2, encoder.media_tokens)
    mean, longest = lengths.typical(1).tokens, lengths.largest(1).tokens
    return LengthEstimate(
        lengths,
        f"from {len(rows):,} rows: {_item_name(config)} has {mean:,} tokens, and at most {longest:,}",
        epoch_items=None if dataset is None else round(len(read.checked) * len(dataset) / len(rows)),
    )


def _item_name(config: TrainConfig) -> str:
    """Returns what the config's batch sizes count."""
    objective = objective_of(config)
    if objective.rolls_out:
        return "a prompt"
    if objective.data_form is DataForm.PAIR:
        return "a pair"
    return "a packed row" if objective.packs(config) else "a sample"
