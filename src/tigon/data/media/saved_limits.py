"""A run's pixel limits and video sampling, written into the files that the stock processor reads."""

import json
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from tigon.data.media.encoder import MediaLimits
from tigon.data.media.processor import Processor, read_processors
from tigon.runtime.files import read_json_object

IMAGE_KEYS = ("image_min_pixels", "image_max_pixels")
VIDEO_KEYS = ("video_min_pixels", "video_max_pixels", "video_fps", "video_maxlen")

_FILES = {"image": "preprocessor_config.json", "video": "video_preprocessor_config.json"}
_COMBINED_FILE = "processor_config.json"  # transformers 5 saves both here, and reads this file first.

# For "image" and "video", those of the processor's settings that limits replace.
Sizes = dict[str, dict[str, Any]]


def read_sizes(folder: Path, model_config: PreTrainedConfig) -> Sizes:
    images, videos = read_processors(folder, model_config)
    cap = videos.max_frame_tokens
    capping = {"cap_pixels_per_frame": cap is not None} | ({"max_video_tokens": cap} if cap else {})
    return {"image": _size_of(images), "video": _size_of(videos) | capping}


def write_limits(
    folder: Path, model_config: PreTrainedConfig, own: Sizes, given: dict[str, Any], *, trains_as_stock: bool
) -> None:
    """Narrows the model's `own` sizes by the limits that the user has `given`.

    The key `tigon_limits` tells training whether to follow the new settings alone, or else which to use.
    """
    limits, vision = MediaLimits(**given), model_config.vision_config
    changes: Sizes = {}
    if given.keys() & IMAGE_KEYS:
        least, most = own["image"]["size"]["shortest_edge"], own["image"]["size"]["longest_edge"]
        low, high = (min(max(n, least), most) for n in (limits.image_min_pixels, limits.image_max_pixels))
        changes["image"] = {"size": {"shortest_edge": low, "longest_edge": high}}
    if given.keys() & VIDEO_KEYS:
        tokens = max(1, limits.video_max_pixels // (vision.patch_size * vision.spatial_merge_size) ** 2)
        changes["video"] = {
            "size": own["video"]["size"],
            "cap_pixels_per_frame": True,
            "max_video_tokens": min(tokens, own["video"].get("max_video_tokens", tokens)),
            "fps": limits.video_fps,
            "min_frames": vision.temporal_patch_size,
            "max_frames": max(limits.video_maxlen, vision.temporal_patch_size),
        }
    for kind, settings in changes.items():
        settings["tigon_limits"] = trains_as_stock or own[kind]
    # Videos take whatever settings they lack from the images', so they get their own first.
    _update(folder, "video", changes.get("video") or {"size": own["video"]["size"], "tigon_limits": False})
    if "image" in changes:
        _update(folder, "image", changes["image"])


def _size_of(processor: Processor) -> dict[str, Any]:
    return {"size": {"shortest_edge": processor.min_pixels, "longest_edge": processor.max_pixels}}


def _update(folder: Path, kind: str, changes: dict[str, Any]) -> None:
    def updated(settings: dict[str, Any]) -> dict[str, Any]:
        # In older files these two keys override `size`.
        return {key: settings[key] for key in settings if key not in ("min_pixels", "max_pixels")} | changes

    path, combined_path, key = folder / _FILES[kind], folder / _COMBINED_FILE, f"{kind}_processor"
    combined: dict[str, Any] = read_json_object(combined_path) if combined_path.is_file() else {}
    if key in combined:
        _write(combined_path, combined | {key: updated(combined[key])})
    if path.is_file():
        _write(path, updated(read_json_object(path)))
    elif key not in combined:
        images = combined.get("image_processor") or read_json_object(folder / _FILES["image"])
        images.pop("image_processor_type", None)
        _write(path, updated(images) | {"video_processor_type": "Qwen3VLVideoProcessor"})


def _write(path: Path, document: dict[str, Any]) -> None:
    path.write_text(json.dumps(document, indent=2) + "\n")
