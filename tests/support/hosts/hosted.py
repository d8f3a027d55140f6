"""What every host is given to train, and how its runs with and without Tigon are compared."""

import json

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor, Qwen3VLVideoProcessor

from support.data.media import noise
from support.families import draw_weights
from tigon.demo.model import save_untrained_model

PATCHED, UNPATCHED = "Tigon runs this", "TIGON IS NOT IN USE"
_WORDS = ["red", "green", "blue", "square", "circle", "above", "beside", "small", "large"]
# Text alone is among them, so that batches and ranks differ in what they hold.
_IMAGE_SIZES = [[(64, 96)], [], [(96, 96)], [(64, 64), (96, 64)], [], [], [(128, 64)], [(64, 64)]]


def write_inputs(folder):
    """`model`, a small Qwen3-VL-MoE in fp32 with its processor, and `rows.json`: chats with `images`."""
    save_untrained_model(folder / "model", ["Describe it", *(f" {word}" for word in _WORDS)], seed=0)
    with torch.no_grad():
        draw_weights(AutoModelForImageTextToText.from_pretrained(folder / "model")).save_pretrained(
            folder / "model"
        )
    # As the released models have it. transformers 5.3 does not know the name that later ones write.
    config = folder / "model/config.json"
    config.write_text(config.read_text().replace("num_local_experts", "num_experts"))
    pixels = {"shortest_edge": 64**2, "longest_edge": 128**2}
    images = json.loads((path := folder / "model/preprocessor_config.json").read_text())
    images |= {"size": pixels, "image_processor_type": "Qwen2VLImageProcessor"}
    path.write_text(json.dumps(images | {"processor_class": "Qwen3VLProcessor"}))
    Qwen3VLVideoProcessor().save_pretrained(folder / "model")
    assert type(AutoProcessor.from_pretrained(folder / "model")).__name__ == "Qwen3VLProcessor"

    rows = []
    for index, sizes in enumerate(_IMAGE_SIZES):
        paths = [folder / f"image-{index}-{place}.png" for place in range(len(sizes))]
        for size, image_path in zip(sizes, paths, strict=True):
            noise(*size, seed=index).save(image_path)
        answer = " ".join(_WORDS[(index + 2 * place) % len(_WORDS)] for place in range(1 + 5 * index % 11))
        turns = [("user", "<image>" * len(sizes) + "Describe it"), ("assistant", answer)]
        messages = [{"role": role, "content": content} for role, content in turns]
        rows.append({"messages": messages, "images": list(map(str, paths))})
    (folder / "rows.json").write_text(json.dumps(rows))
    return folder


def assert_patched(output):
    assert PATCHED in output and UNPATCHED not in output, output[-4000:]


def assert_same_curve(actual, expected, keys=("loss", "grad_norm"), tolerance=1e-4):
    """Takes two of Trainer's log histories. The tolerance is fp32's rounding after a few updates."""
    for key in keys:
        ours, theirs = ([float(log[key]) for log in history if key in log] for history in (actual, expected))
        assert len(theirs) > 1, f"{key} is not logged"
        assert ours == pytest.approx(theirs, rel=tolerance), key
