"""Converts an image of any depth, colour space or transparency to the 8-bit sRGB that a viewer shows."""

import io
from functools import lru_cache
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageCms

ColourTransform = ImageCms.ImageCmsTransform

_WHITE, _GREY, _BLACK = 255, 128, 0
_MIN_CONTRAST = 32  # A colour this close to the background cannot be told from it.
_MAX_HIDDEN_SHARE = 0.05
_MIN_USED_SHARE = 1 / 16  # Values that stay below this share of a range would look black in it.
_NO_DATA = 1e30  # Maps and depth images mark missing values with the largest float.
_WHITE_IS_ZERO = 0
_SRGB_TOLERANCE = 2  # The many published sRGB profiles differ from each other by rounding.


def to_rgb(image: Image.Image) -> Image.Image:
    """An RGB colour profile is left to `rgb_transform`, which is cheaper to apply after shrinking."""
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    mode = {"L": "L", "LA": "L", "CMYK": "CMYK"}.get(image.mode)
    if mode and (transform := _transform(image.info.get("icc_profile"), mode)):
        image = transform.apply(image.convert(mode))
    if alpha is None:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    image.putalpha(alpha)
    return on_background(image)


def rgb_transform(image: Image.Image) -> ColourTransform | None:
    """The transform of RGBX pixels from the image's RGB profile to sRGB, if the two differ."""
    return _transform(image.info.get("icc_profile"), "RGBX")


def on_background(image: Image.Image) -> Image.Image:
    """Puts an RGBA image on white, or on black or grey if white would hide it."""
    level = _background_level(np.asarray(image))
    return Image.alpha_composite(Image.new("RGBA", image.size, (level,) * 3), image).convert("RGB")


def _background_level(pixels: NDArray[np.uint8]) -> int:
    def hidden_share(colours: NDArray[np.uint8], level: int) -> float:
        is_hidden = (np.abs(colours[:, :3].astype(np.int16) - level) < _MIN_CONTRAST).all(axis=1)
        return float(is_hidden.mean())

    alpha = pixels[..., 3]
    solid = alpha > alpha.max() // 2
    around = np.pad(solid, 1, mode="edge")
    outline = solid & ~(around[:-2, 1:-1] & around[2:, 1:-1] & around[1:-1, :-2] & around[1:-1, 2:])
    # White parts inside a darker outline stay visible on white, so only the outline decides.
    if not outline.any() or hidden_share(pixels[outline], _WHITE) < _MAX_HIDDEN_SHARE:
        return _WHITE
    colours = pixels[solid]
    return min((_BLACK, _GREY), key=lambda level: hidden_share(colours, level))


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Scales 16-bit, 32-bit and float grey, which Pillow's own conversion would clip to 0 and 255."""
    stored = np.asarray(image)
    values = stored.astype(np.float64)
    is_known = np.abs(values) < _NO_DATA
    black, white = _shown_range(values[is_known], image.mode)
    shares = np.where(is_known, (values - black) / (white - black), values > 0)
    tiff_tags: Any = getattr(image, "tag_v2", {})
    if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
        shares = 1 - shares
    grey = Image.fromarray((shares * 255).round().astype(np.uint8))
    if (transparent := image.info.get("transparency")) is not None:
        grey.putalpha(Image.fromarray(stored != transparent))
    grey.info["icc_profile"] = image.info.get("icc_profile")
    return grey


def _shown_range(values: NDArray[np.float64], mode: str) -> tuple[float, float]:
    """The values that become black and white: a customary range if one suits, or else the image's own."""
    low, high = float(values.min(initial=0)), float(values.max(initial=0))
    is_flat = bool((values == high).all())
    for white in {"F": (1, 255, 65535), "I": (255, 65535)}.get(mode, (65535,)):
        if low == 0 and high <= white and (is_flat or high >= _MIN_USED_SHARE * white):
            return 0, white
    return low, high


@lru_cache(32)
def _transform(profile: bytes | None, mode: str) -> ColourTransform | None:
    """Returns None where the profile changes nothing, so that sRGB images keep their exact pixels."""
    if not profile:
        return None
    try:
        transform: ColourTransform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGBX"
        )
    except ImageCms.PyCMSError:
        return None  # Viewers disregard a profile that is damaged, or is meant for another colour space.
    levels = product(range(0, 256, 51), repeat=Image.getmodebands(mode))
    probe_bytes = bytes(level for colour in levels for level in colour)
    probe = Image.frombytes(mode, (len(probe_bytes) // Image.getmodebands(mode), 1), probe_bytes)
    plain, converted = (np.asarray(each.convert("RGB"), np.int16) for each in (probe, transform.apply(probe)))
    return transform if np.abs(plain - converted).max() > _SRGB_TOLERANCE else None
