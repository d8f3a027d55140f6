"""One core's time from a JPEG file to patches: `python -m tigon.bench.photos MODEL_FOLDER PHOTO...`."""

import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor

from tigon.data.media.encoder import MediaEncoder, MediaLimits
from tigon.data.media.images import decode_picture
from tigon.data.media.processor import Size, limited_sizes

_ROUNDS = 15


def time_photo(folder: Path, photo: Path, rounds: int = _ROUNDS) -> dict[str, float]:
    """The median CPU time of each way, in milliseconds. They take turns, so that all meet the same load."""
    limits, config = MediaLimits(), AutoConfig.from_pretrained(folder)
    processor = AutoImageProcessor.from_pretrained(folder)
    limited = MediaEncoder(folder, config, limits)
    unlimited = MediaEncoder(folder, config, MediaLimits(image_max_pixels=processor.size["longest_edge"]))
    bounds = {"shortest_edge": processor.size["shortest_edge"], "longest_edge": limits.image_max_pixels}

    def as_llama_factory() -> object:
        image: Image.Image = Image.open(photo)
        for size in limited_sizes(Size(*image.size), limits.image_min_pixels, limits.image_max_pixels)[1:]:
            image = image.resize(size)
        return processor([image], return_tensors="pt")

    tp_size: dict[str, Callable[[], object]] = {
        "decoding alone": lambda: decode_picture(photo),
        "Tigon, full size": lambda: unlimited.encode([photo], []),
        "transformers, full size": lambda: processor([Image.open(photo)], return_tensors="pt"),
        "Tigon, limited": lambda: limited.encode([photo], []),
        "Pillow then transformers, limited": as_llama_factory,
        "transformers, limited": lambda: processor([Image.open(photo)], size=bounds, return_tensors="pt"),
    }
    times: dict[str, list[float]] = {name: [] for name in tp_size}
    for _ in range(rounds):
        for name, way in tp_size.items():
            start = time.process_time()
            way()
            times[name].append(1e3 * (time.process_time() - start))
    return {name: statistics.median(values) for name, values in times.items()}


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in sys.argv[2:]:
        print(name)
        for way, milliseconds in time_photo(Path(sys.argv[1]), Path(name)).items():
            print(f"  {way:36}{milliseconds:8.1f} ms")
