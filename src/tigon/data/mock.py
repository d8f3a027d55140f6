"""Random image-text samples for benchmarks. They need no file, and fill `cutoff_len` with real tokens."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import PreTrainedConfig

from tigon.config.mock_data import MOCK
from tigon.data.examples import Example, RowEncoder
from tigon.data.media.encoder import ImageSource, MediaEncoder, MediaLimits
from tigon.data.media.images import RgbImage
from tigon.data.media.processor import Processor
from tigon.data.mixture import EncodedRow
from tigon.errors import TigonError
from tigon.models.batch import PixelScale
from tigon.models.families import spec_of
from tigon.runtime.files import Origin

SAMPLES = 2**20
_IMAGE_SHARE = 4  # Images take at most one token in so many.
_MARKERS = 2  # Each image has a start and an end token.
_SCALE = PixelScale((127.5,) * 3, (127.5,) * 3)


class MockShape(NamedTuple):
    """The shape that every mock sample has."""

    tokens: int
    labelled: int
    image_patches: tuple[int, ...]  # The number of patches in each image, which is square.


def mock_shape(model_config: PreTrainedConfig, cutoff_len: int, image_max_pixels: int) -> MockShape:
    """Fills a sample with the largest images allowed, up to their share, and then with labelled text."""
    if cutoff_len < _IMAGE_SHARE:
        raise TigonError(f"dataset: {MOCK} needs a cutoff_len of at least {_IMAGE_SHARE}, not {cutoff_len}.")
    if (vision := spec_of(model_config).vision_config(model_config)) is None:
        return MockShape(cutoff_len, cutoff_len - 1, ())
    budget, merge = cutoff_len // _IMAGE_SHARE, vision.spatial_merge_size
    side = max(1, min(math.isqrt(image_max_pixels) // (vision.patch_size * merge), math.isqrt(budget)))
    count = budget // side**2
    return MockShape(cutoff_len, cutoff_len - count * (side**2 + _MARKERS), ((side * merge) ** 2,) * count)


class MockMediaEncoder(MediaEncoder):
    """Draws each image from its name, where a real one would be decoded and resized."""

    def __init__(self, model_config: PreTrainedConfig, limits: MediaLimits, shape: MockShape) -> None:
        vision: Any = model_config.vision_config
        self.limits, self.notes = limits, []
        self._side = math.isqrt(shape.image_patches[0]) * vision.patch_size
        sizes = vision.patch_size, vision.temporal_patch_size, vision.spatial_merge_size
        self._images = Processor(*sizes, self._side**2, self._side**2, _SCALE)
        self.frames = tuple(patches // vision.spatial_merge_size**2 for patches in shape.image_patches)

    def _image(self, source: ImageSource) -> RgbImage:
        generator = np.random.default_rng(zlib.crc32(str(source).encode()))
        return RgbImage(torch.from_numpy(generator.integers(2**24, size=(self._side,) * 2, dtype=np.int32)))


@dataclass(frozen=True)
class MockEncoder(RowEncoder):
    """An encoder for mock samples, which have no tokenizer."""

    def text_of(self, ids: Sequence[int]) -> str:
        """Spells out the ids themselves."""
        return "".join(f"<{token}>" for token in ids)


class MockDataset:
    """A dataset of random samples.

    Each depends on the seed and its index alone, so all ranks and a resumed run agree on it.
    """

    def __init__(self, encoder: RowEncoder, seed: int, size: int = SAMPLES) -> None:
        self._seed, self._size, self._length = seed, size, encoder.truncation.cutoff_len
        self._frames = encoder.media.frames if isinstance(encoder.media, MockMediaEncoder) else ()
        self._words = np.delete(
            np.arange(encoder.vocabulary_size, dtype=np.int32), encoder.media_tokens or []
        )
        opening: list[int] = []
        if tokens := encoder.media_tokens:
            for count in self._frames:
                opening += [tokens.start, *[tokens.image] * count, tokens.end]
        self._opening = np.array(opening, np.int32)
        self._weights = np.arange(self._length) >= len(opening)

    def __len__(self) -> int:
        return self._size

    def read(self, index: int) -> EncodedRow:
        generator = np.random.default_rng([self._seed, index])
        text = generator.choice(self._words, self._length - len(self._opening))
        images = tuple(Path(MOCK, f"{self._seed}-{index}-{number}") for number in range(len(self._frames)))
        example = Example(np.concatenate([self._opening, text]), self._weights, images, frames=self._frames)
        return EncodedRow(MOCK, Origin(Path(MOCK), index + 1), [(example,)])

    def sizes(self) -> NDArray[np.int64]:
        return np.full(self._size, self._length, np.int64)
