"""Times one CPU core on the way from a JPEG file to patches, with Tigon and with transformers."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoConfig, AutoImageProcessor

from tigon.bench.device import kernel_path_of
from tigon.bench.options import Options
from tigon.bench.results import OURS, Measurement
from tigon.data.media.encoder import MediaEncoder, MediaLimits
from tigon.data.media.images import decode_image
from tigon.data.media.processor import Size, limited_sizes

_ROUNDS = 15
_DECODING = "decoding alone"


def time_photo(folder: Path, photo: Path, rounds: int = _ROUNDS) -> dict[str, float]:
    """Returns each method's median CPU time in milliseconds. They take turns, so all meet the same load."""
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

    methods: dict[str, Callable[[], object]] = {
        _DECODING: lambda: decode_image(photo),
        "Tigon, full size": lambda: unlimited.encode([photo], []),
        "transformers, full size": lambda: processor([Image.open(photo)], return_tensors="pt"),
        "Tigon, limited": lambda: limited.encode([photo], []),
        "Pillow then transformers, limited": as_llama_factory,
        "transformers, limited": lambda: processor([Image.open(photo)], size=bounds, return_tensors="pt"),
    }
    times: dict[str, list[float]] = {name: [] for name in methods}
    for _ in range(rounds):
        for name, method in methods.items():
            start = time.process_time()
            method()
            times[name].append(1e3 * (time.process_time() - start))
    return {name: statistics.median(values) for name, values in times.items()}


def run(names: Sequence[str], options: Options, device: torch.device) -> Iterator[Measurement]:
    assert options.model and options.photo
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        for photo in options.photo:
            with Image.open(photo) as image:
                size = f"{image.width} x {image.height}"
            for method, milliseconds in time_photo(options.model, photo).items():
                system = (
                    OURS
                    if method.startswith("Tigon")
                    else "Pillow"
                    if method == _DECODING
                    else "transformers"
                )
                metrics = {"photo": str(photo), "size": size, "method": method, "milliseconds": milliseconds}
                yield Measurement("photos", system, device.type, kernel_path_of(system, device), metrics)
    finally:
        torch.set_num_threads(threads)
