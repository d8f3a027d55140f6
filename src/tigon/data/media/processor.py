"""The sizes that an image passes through: LLaMA-Factory's limits first, then the model's processor."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import PreTrainedConfig

from tigon.data.media.options import MediaOptions
from tigon.data.media.stock_processor import image_processor_class
from tigon.errors import TigonError
from tigon.models.batch import PixelScale
from tigon.runtime.files import read_json_object

# LLaMA-Factory's rules for slivers. The model's processor refuses an aspect ratio above 200.
_MIN_SIDE = 28
_MAX_ASPECT = 200
_REPAIRED_ASPECT = 180
_BICUBIC = 3
# The bounds that qwen-vl-utils keeps whatever a row's options say, in tokens.
_RESIZED_TOKENS = (4, 16384)
_MAX_FRAME_TOKENS = 768
_MAX_VIDEO_TOKENS = 0.9 * 128_000


class Size(NamedTuple):
    """The size of an image in pixels."""

    width: int
    height: int

    @property
    def area(self) -> int:
        return self.width * self.height

    def times(self, scale: float) -> "Size":
        return Size(max(1, int(self.width * scale)), max(1, int(self.height * scale)))


def limited_sizes(size: Size, min_pixels: int, max_pixels: int) -> list[Size]:
    """The size itself, and then one for each time that LLaMA-Factory resamples the image."""
    sizes = [size]
    if size.area > max_pixels:
        sizes.append(size := size.times(math.sqrt(max_pixels / size.area)))
    if size.area < min_pixels:
        sizes.append(size := size.times(math.sqrt(min_pixels / size.area)))
    if min(size) < _MIN_SIDE:
        sizes.append(size := Size(*(max(side, _MIN_SIDE) for side in size)))
    if max(size) > _MAX_ASPECT * min(size):
        sizes.append(Size(*(min(side, _REPAIRED_ASPECT * min(size)) for side in size)))
    return sizes


@dataclass(frozen=True)
class Processor:
    """The settings of a model's image or video processor."""

    patch: int
    temporal_patch: int
    merge: int
    min_pixels: int  # For a video, both bound the sum over its frames.
    max_pixels: int
    scale: PixelScale
    max_frame_tokens: int | None = None
    # The run's limits are among these settings, so training sizes and samples as the stock processor will.
    holds_limits: bool = False

    def tokens(self, size: Size) -> int:
        return size.area // (self.patch * self.merge) ** 2

    def image_size(self, size: Size) -> Size:
        return self._in_whole_blocks(size, 1, self.max_pixels)

    def frame_size(self, size: Size, frames: int) -> Size:
        block, most = self.patch * self.merge, self.max_pixels
        if min(size) < block:
            size = size.times(block / min(size))
        if self.max_frame_tokens is not None:
            share = min(self.max_frame_tokens * block**2, most // frames)
            most = frames * max(share, int(1.05 * self.min_pixels))
        return self._in_whole_blocks(size, frames, most)

    def size_from_options(
        self, size: Size, options: MediaOptions, limits: tuple[int, int], frames: int | None = None
    ) -> Size:
        """The size that qwen-vl-utils gives an image or a frame. The run's limits fill in missing bounds."""
        token_area = (self.patch * self.merge) ** 2
        if options.resized_width and options.resized_height:
            least, most = (tokens * token_area for tokens in _RESIZED_TOKENS)
            return self._within(Size(options.resized_width, options.resized_height), least, most)
        least = limits[0] if options.min_pixels is None else math.ceil(options.min_pixels)
        ceiling = options.max_pixels or (math.inf if options.total_pixels else max(limits[1], least))
        if frames is not None:
            total = options.total_pixels or _MAX_VIDEO_TOKENS * token_area
            share = min(_MAX_FRAME_TOKENS * token_area, total / frames * self.temporal_patch)
            ceiling = min(ceiling, max(share, int(1.05 * least)))
        fitted = self._within(size, min(least, int(ceiling)), int(ceiling))
        if options.min_pixels and not (options.max_pixels or options.total_pixels) and fitted.area < least:
            # The run's maximum yields to the row's minimum.
            return self._scaled_up(size, 1, least)
        return fitted

    def _within(self, size: Size, least: int, most: int) -> Size:
        # qwen-vl-utils rounds a thin side up to one block, where the processor rounds it to none.
        return replace(self, min_pixels=least)._in_whole_blocks(size, 1, max(1, most), min_blocks=1)

    def _scaled_up(self, size: Size, frames: int, least: int) -> Size:
        block, shortfall = self.patch * self.merge, math.sqrt(least / (frames * size.area))
        return Size(*(math.ceil(side * shortfall / block) * block for side in size))

    def _in_whole_blocks(self, size: Size, frames: int, most: int, min_blocks: int = 0) -> Size:
        block = self.patch * self.merge
        blocks = [max(min_blocks, round(side / block)) for side in size]
        pixels = frames * math.prod(blocks) * block**2
        if pixels > most:
            excess = math.sqrt(frames * size.area / most)
            blocks = [max(1, math.floor(side / excess / block)) for side in size]
        elif pixels < self.min_pixels:
            return self._scaled_up(size, frames, self.min_pixels)
        return Size(*(count * block for count in blocks))


def read_processors(folder: Path, config: PreTrainedConfig) -> tuple[Processor, Processor]:
    """Reads a model's image and video processors.

    As in transformers, the first stands in if the second has no settings.
    """
    # AutoProcessor needs torchvision, and installing that can replace the user's torch.
    try:
        stock = image_processor_class().from_pretrained(folder)
    except (OSError, ValueError, TypeError) as error:
        raise TigonError(
            f"{folder} has no readable preprocessor_config.json. Copy it from the model's release."
        ) from error
    settings = stock.to_dict()
    images = _checked(settings, folder, config, "image", "preprocessor_config.json")
    name = "video_preprocessor_config.json"
    own = _optional_json(folder / "processor_config.json").get("video_processor")
    own = own if isinstance(own, dict) else _optional_json(folder / name)
    # The image processor's limits say nothing about videos, even where it stands in for their processor.
    settings.pop("tigon_limits", None)
    return images, _checked({**settings, **own}, folder, config, "video", name)


def _optional_json(path: Path) -> dict[str, Any]:
    return read_json_object(path) if path.is_file() else {}


def _checked(
    settings: dict[str, Any], folder: Path, config: PreTrainedConfig, noun: str, file: str
) -> Processor:
    def refusal(problem: str) -> TigonError:
        return TigonError(
            f"In {folder}, the {noun} processor{problem}. Copy {file} from the model's release."
        )

    limits = settings.get("tigon_limits")
    if isinstance(limits, dict):  # The run reads ids that were made with these earlier settings.
        settings = settings | limits
    size = settings["size"] if isinstance(settings.get("size"), dict) else {}
    least, most = size.get("shortest_edge", 0), size.get("longest_edge", 0)
    if not (settings.get("do_resize") and all(isinstance(n, int | float) and n > 0 for n in (least, most))):
        raise refusal(" must have do_resize: true and a size with shortest_edge and longest_edge")
    if settings.get("resample") != _BICUBIC:
        raise refusal(f" has resample: {settings.get('resample')}, but only bicubic (3) is supported")
    vision = config.vision_config
    expected = (vision.patch_size, vision.temporal_patch_size, vision.spatial_merge_size)
    found = tuple(settings.get(key) for key in ("patch_size", "temporal_patch_size", "merge_size"))
    if found != expected:
        raise refusal(f"'s patch, temporal patch and merge sizes are {found}, but the model's are {expected}")
    try:
        scale = _pixel_scale(settings)
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise refusal(" needs three numbers in image_mean, and three above 0 in image_std") from error
    cap = settings.get("max_video_tokens", 768) if settings.get("cap_pixels_per_frame") else None
    return Processor(*expected, least, most, scale, cap, holds_limits=limits is True)


def _pixel_scale(settings: dict[str, Any]) -> PixelScale:
    unit = 1 / settings["rescale_factor"] if settings["do_rescale"] else 1.0
    given = (settings["image_mean"], settings["image_std"]) if settings["do_normalize"] else (0, 1)
    # In fp32, as the processor does it.
    means, deviations = (torch.tensor(values, dtype=torch.float32).flatten() * unit for values in given)
    if {len(means), len(deviations)} - {1, 3} or not (deviations > 0).all():
        raise ValueError(given)
    return PixelScale(tuple(means.expand(3).tolist()), tuple(deviations.expand(3).tolist()))
