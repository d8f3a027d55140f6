"""Bytes that are normalised on the device give what the processor's floats give."""

from dataclasses import replace

import pytest
import torch

from support.accelerated import accelerated
from support.data.media import floats, media_encoder, noise
from support.families import IMAGE_TOKEN, VIDEO_TOKEN, build, make_config
from tigon.errors import TigonError
from tigon.models.batch import Sample, pack_samples
from tigon.models.passes import PassContext, PassInputs, compute_loss
from tigon.reference.checks.indices import check_pixels
from tigon.reference.compare import faults_among


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("patch", [16, 14])
@pytest.mark.parametrize("stored_frames", [1, 2])
def test_bytes_are_normalised_exactly(device, dtype, patch, stored_frames):
    torch.manual_seed(0)
    assert not faults_among(check_pixels(device, dtype, patch, stored_frames))


@pytest.fixture
def samples(tmp_path):
    """An image, a video, and text alone."""
    paths = [tmp_path / f"{seed}.png" for seed in range(3)]
    for seed, path in enumerate(paths):
        noise(64, 96, seed).save(path)
    encoder = media_encoder(tmp_path)
    rows = [
        ([1, *[IMAGE_TOKEN] * 6, 2, 3], encoder.encode(paths[:1], [])),
        ([4, *[VIDEO_TOKEN] * 6, 5, *[VIDEO_TOKEN] * 6, 6], encoder.encode([], [tuple(paths)])),
        ([7, 8], encoder.encode([], [])),
    ]
    return [Sample(torch.tensor(ids), torch.tensor(ids), **media) for ids, media in rows]


def in_floats(sample):
    names = [name for name in ("pixel_values", "pixel_values_videos") if getattr(sample, name) is not None]
    return replace(sample, pixel_scale=None, **{name: floats(vars(sample), name) for name in names})


@pytest.mark.parametrize("chosen", [[0, 2, 0], [1], [1, 0, 2]])
@pytest.mark.parametrize("hooked", [False, True])
def test_the_model_computes_the_same_from_bytes_and_floats(device, samples, chosen, hooked):
    model = accelerated(build("qwen3_vl"), device)
    if hooked:
        model.model.visual.patch_embed.register_forward_hook(lambda *_: None)
    as_bytes = pack_samples([samples[index] for index in chosen], model.config)
    as_floats = pack_samples([in_floats(samples[index]) for index in chosen], model.config)
    assert as_bytes.patches.pixels.dtype == torch.uint8
    batches = (batch.to(device) for batch in (as_bytes, as_floats))
    losses = [compute_loss(model, PassInputs(batch), PassContext(), batch.labelled).loss for batch in batches]
    assert torch.equal(*losses)


def test_bytes_and_floats_do_not_mix(samples):
    with pytest.raises(TigonError, match="differ in pixel_scale"):
        pack_samples([samples[0], in_floats(samples[0])], make_config("qwen3_vl"))
    with pytest.raises(TigonError, match="uint8"):
        pack_samples([replace(samples[0], pixel_values=floats(vars(samples[0])))], make_config("qwen3_vl"))
