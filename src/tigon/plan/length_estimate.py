"""The lengths that `tigon plan` goes by: those of the config's data, or else assumed ones."""

from itertools import islice
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedConfig

from tigon.checkpoint.starting_point import StartingPoint
from tigon.config.schema import TrainConfig
from tigon.data.batching.windows import CHECKED_ROWS, Arrangement, Whole, rows_of
from tigon.data.mock import mock_shape
from tigon.data.splits import open_splits
from tigon.errors import TigonError
from tigon.objectives.registry import objective_of
from tigon.plan.lengths import Lengths
from tigon.plan.shapes import Load
from tigon.train.preflight import sources_of

_MARKERS = 2  # around each image
_MOST_TOKENS = 2**24  # The planner counts a micro-batch's pairs of tokens in 64 bits.


class LengthEstimate(NamedTuple):
    lengths: Lengths
    source: str  # where they come from, in words
    caveat: str | None = None


def estimate_lengths(
    config: TrainConfig, model: PreTrainedConfig, tokens: int | None, images: int | None
) -> LengthEstimate:
    """With `tokens` or `images` for each sample, the data is not read."""
    if config.is_mock and tokens is None and images is None:
        shape = mock_shape(model, config.cutoff_len, config.image_max_pixels)
        load = Load.of(shape.labelled, [shape.tokens], shape.image_patches)
        return LengthEstimate(Lengths([load]), f"mock samples of {shape.tokens:,} tokens")
    if tokens is not None or images is not None:
        return assume(config, model, tokens, images)
    try:
        return _read(config)
    except (TigonError, OSError) as error:
        assumed = assume(config, model, None, None)
        first, *details = str(error).splitlines()
        cause = " ".join([first, *map(str.strip, details[: first.endswith(":")])]).rstrip(".")
        return assumed._replace(caveat=f"The data was not read: {cause}. Or give --tokens and --images.")


def assume(
    config: TrainConfig, model: PreTrainedConfig, tokens: int | None, images: int | None
) -> LengthEstimate:
    """Samples as long as allowed, whose text all has a loss. A chat has one image as large as allowed."""
    tokens, vision = tokens or config.cutoff_len, getattr(model, "vision_config", None)
    if tokens > config.cutoff_len:
        raise TigonError(f"--tokens {tokens} is above cutoff_len ({config.cutoff_len}). Raise that too.")
    if tokens > _MOST_TOKENS:
        raise TigonError(
            f"Samples of {tokens:,} tokens are too long to plan. Give their real length as --tokens."
        )
    if images and not vision:
        raise TigonError(f"--images {images}: {config.model_name_or_path} reads only text.")
    images = int(bool(vision) and config.stage != "pt") if images is None else images
    each, merged = 0, vision.spatial_merge_size**2 if vision else 0
    if vision and images:
        each = min(
            config.image_max_pixels // (vision.patch_size**2 * merged), tokens // (2 * images) - _MARKERS
        )
        if each < 1:
            raise TigonError(f"A sample of {tokens} tokens has no room for {images} images. Lower --images.")
    samples = 2 if config.stage == "dpo" else config.cutoff_len // tokens if config.packs else 1
    labelled = 0 if config.stage == "grpo" else tokens - images * (each + _MARKERS)
    load = Load.of(samples * labelled, [tokens] * samples, [each * merged] * (images * samples))
    media = f", with {images} image{'s' * (images > 1)} of {each:,}" if images else ""
    return LengthEstimate(
        Lengths([load]),
        f"assumed: every {'prompt' if config.stage == 'grpo' else 'sample'} has {tokens:,} tokens{media}",
    )


def _read(config: TrainConfig) -> LengthEstimate:
    """It writes no cache, and fetches no dataset."""
    sources = sources_of(config)
    if remote := next((source for source in sources if source.hub), None):
        raise TigonError(f"{remote.name} is on the hub")
    start = StartingPoint(config, objective_of(config).data_form)
    config = start.config
    encoder = start.make_encoder()
    split = open_splits(config.model_copy(update={"eval_dataset": None}), sources, encoder)["train"]
    if (corpus := split.corpus) is None:
        rows = list(islice(split.rows(), CHECKED_ROWS))
    else:
        rows = rows_of(
            corpus, sorted(np.random.default_rng(0).permutation(len(corpus))[:CHECKED_ROWS].tolist())
        )
    capacity = config.cutoff_len if config.packs else None
    read = Whole(rows, Arrangement(capacity, None, config.preprocessing_num_workers or 1))
    read.survey.require_enough(config.max_bad_share)
    merge = start.model_config.vision_config.spatial_merge_size if encoder.media else 0
    lengths = Lengths.of(read.checked, merge**2)
    unit = {"dpo": "a pair", "grpo": "a prompt"}.get(
        config.stage, "a packed row" if config.packs else "a sample"
    )
    mean, most = lengths.typical(1).tokens, lengths.largest(1).tokens
    return LengthEstimate(
        lengths,
        f"from {len(rows):,} rows: {unit} has {mean:,} tokens, and at most {most:,}",
    )
