"""Image files: what their headers say, and their pixels as a viewer shows them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from tigon.data.media_files import IMAGES, Source, cached_by_file
from tigon.data.processor import Size
from tigon.errors import TigonError
from tigon.ops.library import kernels

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535

_END_MARKS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_FIRST_SIDEWAYS_ORIENTATION = 5


class Picture(NamedTuple):
    pixels: Tensor  # int32 [height, width] as stored: red, green, blue and an unused byte
    orientation: int = 1  # EXIF's

    @property
    def size(self) -> Size:
        return _upright(Size(self.pixels.shape[1], self.pixels.shape[0]), self.orientation)

    def resized(self, size: Size, *, as_torch: bool) -> "Picture":
        """Upright, with the bits that torch's bicubic filter gives, or else Pillow's."""
        if self.orientation == 1 and size == self.size:
            return self
        return Picture(kernels.resize_picture(self.pixels, self.orientation, *size, as_torch))

    def as_image(self) -> Image.Image:
        upright = self.resized(self.size, as_torch=False).pixels.numpy()
        return Image.frombytes("RGB", self.size, upright.tobytes(), "raw", "RGBX")


class PictureHeader(NamedTuple):
    size: Size  # upright
    rotated: bool


@cached_by_file
def read_header(source: Source) -> PictureHeader:
    with _opened(source) as (image, file):
        header = PictureHeader(_upright(Size(*image.size), _turn_to_apply(image)), _orientation(image) != 1)
        if (mark := _END_MARKS.get(image.format or "")) and not _lies_ahead(file, mark):
            image.load()  # Almost surely cut short. The decoder has the last word.
        return header


def decode_picture(source: Source) -> Picture:
    """On white, in 8-bit RGB."""
    with _opened(source) as (image, _):
        orientation, size = _turn_to_apply(image), image.size
        if image.format in ("JPEG", "MPO") and image.mode == "RGB":
            # Taking the pixels out of Pillow afterwards would cost up to half as much again as decoding.
            pixels = np.empty(size[::-1], np.int32)
            image.im = canvas = Image.frombuffer("RGBX", size, pixels, "raw", "RGBX", 0, 1).im
            image.load()
            if image.im is canvas:
                return Picture(torch.from_numpy(pixels), orientation)
        flat = _flattened(image)
        packed = torch.frombuffer(bytearray(flat.tobytes("raw", "RGBX")), dtype=torch.int32)
        return Picture(packed.view(flat.height, flat.width), orientation)


def check_size(size: Size, what: str) -> None:
    if size.area > MAX_PIXELS or max(size) > MAX_SIDE:
        raise TigonError(
            f"{what} is {size.width} x {size.height}, over the limit of {MAX_PIXELS:,} pixels or "
            f"{MAX_SIDE:,} a side. Scale it down."
        )


def _upright(stored: Size, orientation: int) -> Size:
    return Size(*stored[::-1]) if orientation >= _FIRST_SIDEWAYS_ORIENTATION else stored


def _orientation(image: Image.Image) -> int:
    try:
        # PNG's own method would decode the image, to look for tags behind it.
        tag = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # Viewers show a picture with broken tags as it is stored.
        return 1
    return tag if isinstance(tag, int) and 1 <= tag <= 8 else 1


def _turn_to_apply(image: Image.Image) -> int:
    return 1 if image.format == "TIFF" else _orientation(image)  # Pillow turns a TIFF itself.


def _lies_ahead(file: BinaryIO, mark: bytes) -> bool:
    """The file stands behind its header, and so behind any thumbnail with an end mark of its own."""
    start = file.tell()
    file.seek(max(start, file.seek(0, os.SEEK_END) - 1024))
    if mark in file.read():
        return True
    # Phones append things to a photo, even a video.
    file.seek(start)
    overlap = b""
    while block := file.read(2**20):
        if mark in overlap + block:
            return True
        overlap = block[-len(mark) :]
    return False


def _flattened(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow's own conversion clips 16-bit grey at 255 instead of scaling it.
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextmanager
def _opened(source: Source) -> Iterator[tuple[Image.Image, BinaryIO]]:
    what = IMAGES.describe(source)
    try:
        with IMAGES.open(source) as file, Image.open(file) as image:
            if image.format == "EPS":
                raise TigonError(f"{what} is PostScript, which is a program. Convert it to PNG.")
            check_size(Size(*image.size), what)
            yield image, file
    except (TigonError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise TigonError(f"{what} is not an image in a format that Pillow reads.") from error
    except Image.DecompressionBombError as error:
        raise TigonError(f"{what} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.") from error
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise TigonError(f"{what} cannot be read: {error}") from error
