"""Image files as the vision tower's patches. Counting an image's tokens reads only its header."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tigon.errors import TigonError

# LLaMA-Factory's rules for slivers. The model's processor refuses an aspect ratio above 200.
_MIN_SIDE = 28
_MAX_ASPECT = 200
_REPAIRED_ASPECT = 180


@dataclass(frozen=True)
class ImageEncoder:
    """Scales an image into [min_pixels, max_pixels], then hands it to the model's own processor."""

    processor: Qwen2VLImageProcessorPil
    token_id: int  # The placeholder that stands for one merged patch.
    min_pixels: int
    max_pixels: int

    def count_tokens(self, path: Path) -> int:
        # Every sizing rule treats width and height alike, so the EXIF orientation is not needed here.
        with _opened(path) as image:
            width, height = self._limited_size(*image.size)
        # Older releases of transformers fail on their own default for the last argument.
        patches = self.processor.get_number_of_image_patches(height, width, {})
        return int(patches // self.processor.merge_size**2)

    def encode(self, paths: Sequence[Path]) -> tuple[torch.Tensor, torch.Tensor]:
        """The patches of all the images, [P, C*T*p*p], and their grids, [n, 3]."""
        images = [image.resize(self._limited_size(*image.size)) for image in map(load_rgb, paths)]
        features = self.processor(images, return_tensors="pt")
        return features["pixel_values"], features["image_grid_thw"]

    def _limited_size(self, width: int, height: int) -> tuple[int, int]:
        area = width * height
        scale = math.sqrt(min(max(area, self.min_pixels), self.max_pixels) / area)
        width, height = max(int(width * scale), _MIN_SIDE), max(int(height * scale), _MIN_SIDE)
        if max(width, height) > _MAX_ASPECT * min(width, height):
            longest = _REPAIRED_ASPECT * min(width, height)
            return min(width, longest), min(height, longest)
        return width, height


def find_image(name: str, folders: Sequence[Path]) -> Path:
    if name.startswith(("http://", "https://", "data:")):
        raise TigonError(f"the image {name[:80]!r} is a URL. Save it as a file and give its path.")
    for folder in folders:
        if (path := folder / name).is_file():
            return path
    if Path(name).is_absolute():
        raise TigonError(f"the image {name!r} does not exist.")
    searched = ", ".join(dict.fromkeys(str(folder.resolve()) for folder in folders))
    raise TigonError(f"the image {name!r} is not in {searched}. Correct the path, or set media_dir.")


def load_rgb(path: Path) -> Image.Image:
    """The image as a viewer shows it: upright, on white, in 8-bit RGB."""
    with _opened(path) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):
            # Pillow's own conversion clips 16-bit grey at 255 instead of scaling it.
            image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    try:
        with Image.open(path) as image:
            yield image
    except UnidentifiedImageError as error:
        raise TigonError(f"{path} is not an image in a format that Pillow reads.") from error
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise TigonError(f"the image {path} cannot be read: {error}") from error
