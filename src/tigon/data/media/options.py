"""Options that a row sets for one image or video, under the names that qwen-vl-utils and ms-swift use."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Generic, Literal, TypeVar

from tigon.errors import TigonError

Kind = Literal["image", "video"]
Plain = TypeVar("Plain")
Plain_co = TypeVar("Plain_co", covariant=True)

_IMAGE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
_SIZE_KEYS = (*_IMAGE_KEYS, "total_pixels")
_SAMPLING_KEYS = ("nframes", "fps", "min_frames", "max_frames", "video_start", "video_end")
_COUNT_KEYS = ("resized_height", "resized_width", "nframes", "min_frames", "max_frames")

OPTION_KEYS: Mapping[str, frozenset[str]] = {
    "image": frozenset(_IMAGE_KEYS),
    "video": frozenset((*_SIZE_KEYS, *_SAMPLING_KEYS, "sample_fps", "raw_fps")),
}

# Each pair of groups says one thing in two ways, so a part that uses one group inherits none of the other.
_ALTERNATIVES = (
    (("nframes",), ("fps", "min_frames", "max_frames")),
    (("resized_height", "resized_width"), ("min_pixels", "max_pixels", "total_pixels")),
)
_BOUNDS = (
    ("min_pixels", "max_pixels"),
    ("min_frames", "max_frames"),
    ("min_frames", "nframes"),
    ("nframes", "max_frames"),
)


@dataclass(frozen=True)
class MediaOptions:
    """An option that is None is left to the run's settings. The object is false if it sets no option."""

    min_pixels: float | None = None  # The area of an image, or of each frame.
    max_pixels: float | None = None
    total_pixels: float | None = None  # The area of a video, in which each pair of frames counts once.
    resized_height: int | None = None
    resized_width: int | None = None
    nframes: int | None = None
    fps: float | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    video_start: float | None = None  # In seconds.
    video_end: float | None = None
    sample_fps: float | None = None  # The rate of a list of frames.
    raw_fps: float | None = None  # The rate that gives a list's timestamps, if it is not sample_fps.

    def __bool__(self) -> bool:
        return self != NO_OPTIONS

    @property
    def sets_size(self) -> bool:
        return any(getattr(self, key) is not None for key in _SIZE_KEYS)

    @property
    def sets_sampling(self) -> bool:
        return any(getattr(self, key) is not None for key in _SAMPLING_KEYS)

    def to_json(self) -> dict[str, float]:
        return {key: value for key, value in asdict(self).items() if value is not None}

    @staticmethod
    def from_json(stored: Mapping[str, object]) -> "MediaOptions":
        if unknown := sorted(stored.keys() - OPTION_KEYS["video"]):
            raise TigonError(f"the stored media option `{unknown[0]}` is unknown. Upgrade Tigon to read it.")
        return read_options(stored, "video", "the stored media options")


NO_OPTIONS = MediaOptions()


@dataclass(frozen=True)
class WithOptions(Generic[Plain_co]):
    """An image or a video, as a row names it or as it was found, together with its options."""

    source: Plain_co
    options: MediaOptions


def with_options(source: Plain, options: MediaOptions) -> Plain | WithOptions[Plain]:
    """Wraps the source only if there is an option to carry."""
    return WithOptions(source, options) if options else source


def split_options(source: Plain | WithOptions[Plain]) -> tuple[Plain, MediaOptions]:
    return (source.source, source.options) if isinstance(source, WithOptions) else (source, NO_OPTIONS)


def read_options(
    fields: Mapping[str, object], kind: Kind, name: str, inherited: MediaOptions = NO_OPTIONS
) -> MediaOptions:
    """Reads the keys of `OPTION_KEYS[kind]` and no others. `inherited` holds the options of the whole row."""
    values: dict[str, Any] = {
        key: _number(key, value, name)
        for key, value in fields.items()
        if key in OPTION_KEYS[kind] and value is not None and value != ""
    }
    replaced: set[str] = set()
    for first, second in _ALTERNATIVES:
        replaced.update(second if values.keys() & first else first if values.keys() & second else ())
    for key, value in inherited.to_json().items():
        if key in OPTION_KEYS[kind] and key not in replaced:
            values.setdefault(key, value)
    _check_together(values, name)
    return MediaOptions(**values)


def run_options(fields: Mapping[str, float] | None, kind: Kind) -> MediaOptions:
    """Reads the key `image_options` or `video_options`."""
    if unknown := sorted((fields or {}).keys() - OPTION_KEYS[kind]):
        raise TigonError(f"{kind}_options has no `{unknown[0]}`. Use {', '.join(sorted(OPTION_KEYS[kind]))}.")
    return read_options(fields or {}, kind, f"{kind}_options")


def _number(key: str, value: object, name: str) -> float:
    # Qwen's own examples write a number as text, and so does every CSV cell.
    try:
        number = float(value) if isinstance(value, int | float | str) and value is not True else math.nan
    except (ValueError, OverflowError):
        number = math.nan
    if key in _COUNT_KEYS:
        expected, is_valid = "a whole number above 0", number > 0 and number.is_integer()
    elif key in ("video_start", "min_pixels"):
        expected, is_valid = "a number, 0 or more", number >= 0
    else:
        expected, is_valid = "a number above 0", number > 0
    if not is_valid or number > 2**53:
        raise TigonError(f"`{key}` of {name} must be {expected}, not {value!r:.40}.")
    return int(number) if number.is_integer() else number


def _check_together(values: Mapping[str, float], name: str) -> None:
    if "nframes" in values and "fps" in values:
        raise TigonError(f"{name} has both `nframes` and `fps`. Keep one of them.")
    if ("resized_height" in values) != ("resized_width" in values):
        raise TigonError(f"{name} has only one of `resized_height` and `resized_width`. Give both.")
    for low, high in _BOUNDS:
        if values.get(low, 0) > values.get(high, math.inf):
            raise TigonError(f"`{low}` of {name} is {values[low]}, above its `{high}` of {values[high]}.")
    if values.get("video_start", 0) >= values.get("video_end", math.inf):
        raise TigonError(f"`video_end` of {name} must be later than its `video_start`.")
