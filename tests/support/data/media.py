"""Small images and videos, an encoder for them, and what transformers makes of the same pixels."""

import json
import math

import numpy as np
import torch
from PIL import Image

from support.families import make_config
from tigon.data.media.encoder import MediaEncoder, MediaLimits
from tigon.ops.library import kernels

GREY_STEP = 6
PROCESSOR = {
    "size": {"shortest_edge": 1024, "longest_edge": 2**24},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
    "image_mean": [0.48, 0.45, 0.4],
    "image_std": [0.26, 0.3, 0.28],
}


def media_encoder(folder, processor=None, video_processor=None, **limits):
    (folder / "preprocessor_config.json").write_text(json.dumps(PROCESSOR | (processor or {})))
    if video_processor is not None:
        (folder / "video_preprocessor_config.json").write_text(json.dumps(PROCESSOR | video_processor))
    return MediaEncoder(folder, make_config("qwen3_vl"), MediaLimits(**limits))


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def floats(encoded, name="pixel_values"):
    scale = encoded["pixel_scale"]
    return kernels.normalize_pixels(encoded[name], scale.means, scale.deviations, 2, 16, torch.float32)


def shrunk(image, max_pixels):
    """LLaMA-Factory's step before the processor, for an image that is neither tiny nor a sliver."""
    scale = min(1, math.sqrt(max_pixels / (image.width * image.height)))
    return pillow_resized(image, (int(image.width * scale), int(image.height * scale)))


def pillow_resized(image, size):
    """Rows first, as in Pillow 11, which LLaMA-Factory installs. Pillow 13 chooses the order by shape."""
    return image.resize((size[0], image.height)).resize(size)


def numbered(count, size=(64, 64)):
    """Frames whose brightness tells their number."""
    return [Image.new("RGB", size, (GREY_STEP * number,) * 3) for number in range(count)]


def numbers_seen(encoder, source):
    encoded = encoder.encode([], [source])
    ((pairs, _, _),) = encoded["video_grid_thw"]
    greys = encoded["pixel_values_videos"].view(pairs, -1, 3, 2, 256).float().mean((1, 2, 4))
    return (greys.flatten() / GREY_STEP).round().int().tolist()


def write_video(
    path,
    images,
    fps=10,
    codec="libx264",
    ticks=None,
    degrees=0,
    mirror=False,
    aspect=None,
    keys=None,
    **options,
):
    """Frame i is shown at ticks[i] / fps seconds. `keys` tells x264 where to put key frames."""
    import av  # Tests of images run without it.

    with av.open(path, "w", options=options) as container:
        stream = container.add_stream(codec, rate=fps)
        stream.codec_context.width, stream.codec_context.height = images[0].size
        stream.codec_context.pix_fmt = "yuv420p"
        if keys:
            stream.codec_context.options = {"x264-params": keys}
        if degrees or mirror:
            stream.set_display_rotation(degrees, hflip=mirror)
        if aspect:
            stream.codec_context.sample_aspect_ratio = aspect
        for image, tick in zip(images, ticks or range(len(images)), strict=True):
            frame = av.VideoFrame.from_image(image)
            frame.pts = tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path
