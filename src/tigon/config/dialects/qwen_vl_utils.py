"""The settings under which images and videos are sized and sampled as qwen-vl-utils does it."""

from tigon.config.dialects.rules import Settings

TOKEN_AREA = 32 * 32  # The pixels of one token, in every supported model that reads images.
MIN_FRAMES, MAX_FRAMES = 4, 768


def image_settings(least: int, most: int, **options: int | None) -> Settings:
    """The limits are given twice: the options choose the rule, and the keys are saved with the model."""
    return {
        "image_min_pixels": least,
        "image_max_pixels": most,
        "image_options": _given({"max_pixels": most, **options}),
    }


def video_settings(least: int, most: int, **options: int | None) -> Settings:
    return {
        "video_min_pixels": least,
        "video_max_pixels": most,
        "video_options": _given({"max_pixels": most, **options}),
    }


def _given(options: dict[str, int | None]) -> dict[str, int]:
    return {name: value for name, value in options.items() if value is not None}
