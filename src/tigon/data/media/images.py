"""Image files: what their headers say, and their pixels as a viewer shows them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, UnidentifiedImageError
from torch import Tensor

from tigon.data.media.colours import ColourTransform, rgb_transform, to_rgb
from tigon.data.media.files import IMAGES, Source, cached_by_file
from tigon.data.media.processor import Size
from tigon.errors import TigonError
from tigon.ops.library import kernels

MAX_PIXELS = 80_000_000
MAX_SIDE = 65_535

_END_MARKS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
_FIRST_SIDEWAYS_ORIENTATION = 5


class RgbImage(NamedTuple):
    """A decoded image, with the orientation that has yet to be applied to it."""

    # int32 [height, width], in stored orientation. Each holds red, green, blue and an unused byte.
    pixels: Tensor
    orientation: int = 1  # The value of the EXIF tag.
    to_srgb: ColourTransform | None = None

    @staticmethod
    def from_image(image: Image.Image) -> "RgbImage":
        packed = torch.frombuffer(bytearray(image.tobytes("raw", "RGBX")), dtype=torch.int32)
        return RgbImage(packed.view(image.height, image.width))

    @property
    def size(self) -> Size:
        return upright_size(Size(self.pixels.shape[1], self.pixels.shape[0]), self.orientation)

    def resized(self, size: Size, *, as_torch: bool) -> "RgbImage":
        """The upright image in sRGB, with the bits of torch's bicubic filter, or else of Pillow's."""
        pixels = self.pixels
        if self.orientation != 1 or size != self.size:
            pixels = kernels.resize_image(pixels, self.orientation, *size, as_torch)
        if self.to_srgb is None:
            return RgbImage(pixels)
        stored = Image.frombytes("RGBX", size, pixels.numpy().tobytes())
        return RgbImage.from_image(self.to_srgb.apply(stored))

    def as_image(self) -> Image.Image:
        upright = self.resized(self.size, as_torch=False).pixels.numpy()
        return Image.frombytes("RGB", self.size, upright.tobytes(), "raw", "RGBX")


class ImageHeader(NamedTuple):
    """The facts that an image file's header gives."""

    size: Size  # The size of the upright image.
    rotated: bool


@cached_by_file
def read_header(source: Source) -> ImageHeader:
    with _opened(source) as (image, file):
        # pillow-heif turns a photo itself, and moves the tag aside.
        is_turned = (image.info.get("original_orientation") or _orientation(image)) != 1
        header = ImageHeader(upright_size(Size(*image.size), _turn_to_apply(image)), is_turned)
        if (mark := _END_MARKS.get(image.format or "")) and not _lies_ahead(file, mark):
            image.load()  # Almost surely cut short. The decoder has the last word.
        return header


def decode_image(source: Source) -> RgbImage:
    """Decodes an image, or the first frame or page of one that has several, to opaque 8-bit RGB."""
    with _opened(source) as (image, _):
        orientation, size, to_srgb = _turn_to_apply(image), image.size, rgb_transform(image)
        if image.format in ("JPEG", "MPO") and image.mode == "RGB":
            # Taking the pixels out of Pillow afterwards would cost up to half as much again as decoding.
            pixels = np.empty(size[::-1], np.int32)
            image.im = canvas = Image.frombuffer("RGBX", size, pixels, "raw", "RGBX", 0, 1).im
            image.load()
            if image.im is canvas:
                return RgbImage(torch.from_numpy(pixels), orientation, to_srgb)
        return RgbImage(RgbImage.from_image(to_rgb(image)).pixels, orientation, to_srgb)


def check_size(size: Size, what: str) -> None:
    if size.area > MAX_PIXELS or max(size) > MAX_SIDE:
        raise TigonError(
            f"{what} is {size.width} x {size.height}, over the limit of {MAX_PIXELS:,} pixels or "
            f"{MAX_SIDE:,} a side. Scale it down."
        )


def upright_size(stored: Size, orientation: int) -> Size:
    return Size(*stored[::-1]) if orientation >= _FIRST_SIDEWAYS_ORIENTATION else stored


def _orientation(image: Image.Image) -> int:
    try:
        # PNG's own method would decode the image, to look for tags behind it.
        tag = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    except Exception:  # Viewers show an image with broken tags as it is stored.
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


def _open_image(file: BinaryIO) -> Image.Image:
    if file.read(8)[4:] == b"ftyp":  # A HEIC photo begins as an MP4 file does.
        import pillow_heif

        pillow_heif.register_heif_opener()
    file.seek(0)
    return Image.open(file)


@contextmanager
def _opened(source: Source) -> Iterator[tuple[Image.Image, BinaryIO]]:
    what = IMAGES.describe(source)
    try:
        with IMAGES.open(source) as file, _open_image(file) as image:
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
