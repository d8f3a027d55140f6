import base64
import struct
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFile, ImageOps
from transformers import Qwen2VLImageProcessor

from support.data.media import floats, media_encoder, noise, pillow_resized, shrunk
from tigon.data.media.images import decode_image
from tigon.data.media.processor import Size, limited_sizes
from tigon.errors import TigonError

UPRIGHT = np.asarray(noise(64, 96))
# How a camera stores that image under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


def save(image, path, orientation=1, **options):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.save(path, exif=exif, **options)
    return path


def decoded(path):
    return np.asarray(decode_image(path).as_image())


@pytest.fixture
def encoder(tmp_path):
    return media_encoder(tmp_path, image_max_pixels=128 * 128)


@pytest.mark.parametrize("seed", range(40))
def test_resampling_gives_the_bits_of_pillow_and_of_torch(tmp_path, seed):
    old, new = (Size(*map(int, sides)) for sides in np.random.default_rng(seed).integers(4, 400, (2, 2)))
    new = new._replace(width=old.width) if seed % 8 == 0 else new
    image = noise(*old, seed)
    decoded = decode_image(save(image, tmp_path / "a.bmp"))
    np.testing.assert_array_equal(decoded.resized(new, as_torch=False).as_image(), pillow_resized(image, new))
    planes = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
    expected = torch.nn.functional.interpolate(planes, new[::-1], mode="bicubic", antialias=True)
    np.testing.assert_array_equal(
        decoded.resized(new, as_torch=True).as_image(), expected[0].permute(1, 2, 0)
    )


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_patches_are_those_of_the_models_processor_after_the_pixel_limit(tmp_path, encoder, suffix):
    sizes = [(300, 168), (64, 96), (45, 70), (701, 1003)]
    paths = [save(noise(*size), tmp_path / f"{size[0]}.{suffix}") for size in sizes]
    processor = Qwen2VLImageProcessor.from_pretrained(tmp_path)
    expected = processor([shrunk(Image.open(path), 128 * 128) for path in paths], return_tensors="pt")
    encoded = encoder.encode(paths, [])
    assert encoded["pixel_values"].dtype == torch.uint8
    assert 8 * encoded["pixel_values"].nbytes == expected["pixel_values"].nbytes
    assert torch.equal(floats(encoded), expected["pixel_values"])
    assert torch.equal(encoded["image_grid_thw"], expected["image_grid_thw"])
    seen = processor([encoder.as_seen(path) for path in paths], do_resize=False, return_tensors="pt")
    assert torch.equal(seen["pixel_values"], expected["pixel_values"])


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
def test_a_photo_is_turned_upright(tmp_path, encoder, orientation, suffix):
    path = save(
        Image.fromarray(STORED[orientation].copy()), tmp_path / f"a.{suffix}", orientation, lossless=True
    )
    np.testing.assert_array_equal(encoder.as_seen(path), UPRIGHT)
    assert encoder.measure_image(path) == (6, 64, 96, orientation != 1)


@pytest.mark.parametrize(
    "options",
    [
        {"progressive": True},
        {"subsampling": 0},
        {"format": "MPO", "save_all": True, "append_images": [noise(9, 9)]},
    ],
)
def test_each_kind_of_jpeg_decodes_as_pillow_decodes_it(tmp_path, encoder, options):
    path = save(noise(101, 67), tmp_path / "a.jpg", **options)
    np.testing.assert_array_equal(decoded(path), Image.open(path))
    assert encoder.measure_image(path)[1:3] == (101, 67)


@pytest.mark.parametrize("orientation", STORED)
def test_a_jpeg_is_turned_before_it_is_resized(tmp_path, encoder, orientation):
    path = save(noise(301, 203), tmp_path / "a.jpg", orientation)
    upright = save(ImageOps.exif_transpose(Image.open(path)), tmp_path / "b.png")
    np.testing.assert_array_equal(encoder.as_seen(path), encoder.as_seen(upright))


@pytest.mark.parametrize(
    ("mode", "ink", "options"),
    [("RGBA", (0, 0, 0, 255), {}), ("LA", (0, 255), {}), ("P", 1, {"transparency": 0})],
)
def test_black_ink_on_transparent_black_lands_on_white(tmp_path, mode, ink, options):
    image = Image.new(mode, (2, 1))
    if mode == "P":
        image.putpalette([0] * 6)
    image.putpixel((1, 0), ink)
    assert decoded(save(image, tmp_path / "a.png", **options)).tolist() == [[[255, 255, 255], [0, 0, 0]]]


def test_sixteen_bit_grey_is_scaled_not_clipped(tmp_path):
    ramp = Image.fromarray(np.array([[0, 257, 128 * 257, 65535]], dtype=np.uint16))
    assert decoded(save(ramp, tmp_path / "a.png"))[0, :, 0].tolist() == [0, 1, 128, 255]


@pytest.mark.parametrize(
    ("mode", "ink", "rgb"), [("CMYK", (255, 0, 0, 0), [0, 255, 255]), ("L", 90, [90] * 3)]
)
def test_cmyk_and_grey_jpegs_become_rgb(tmp_path, mode, ink, rgb):
    assert decoded(save(Image.new(mode, (8, 8), ink), tmp_path / "a.jpg", quality=100))[4, 4].tolist() == rgb


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (31, 639), (2048, 9), (1, 9000), (300, 168), (1700, 2200)])
@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize("max_pixels", [1024, 128 * 128])
def test_the_header_tells_how_many_tokens_decoding_gives(tmp_path, size, orientation, max_pixels):
    path = save(Image.new("RGB", size), tmp_path / "a.jpg", orientation)
    encoder = media_encoder(tmp_path, image_max_pixels=max_pixels)
    encoded = encoder.encode([path], [])
    tokens = encoder.measure_image(path).tokens
    assert 0 < 4 * tokens == len(encoded["pixel_values"]) == encoded["image_grid_thw"].prod()


def test_a_sliver_is_widened_and_then_shortened():
    assert limited_sizes(Size(1, 9000), 1024, 2**20) == [(1, 9000), (28, 9000), (28, 5040)]


@pytest.mark.parametrize(("side", "tokens"), [(8, 4), (96, 9), (1000, 16)])
def test_images_are_scaled_into_the_pixel_limits(tmp_path, side, tokens):
    path = save(Image.new("RGB", (side, side)), tmp_path / "a.png")
    encoder = media_encoder(tmp_path, image_min_pixels=64 * 64, image_max_pixels=128 * 128)
    assert encoder.measure_image(path).tokens == tokens


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_measuring_decodes_nothing_and_keeps_nothing(tmp_path, encoder, monkeypatch, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.new("RGB", (1700, 2200)).save(path)
    path.write_bytes(content := path.read_bytes() + bytes(5000))  # A phone's trailer.
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("decoded"))
    assert encoder.measure_image(path) == (20, 1700, 2200, False)
    tracemalloc.start()
    try:
        for row in range(300):
            assert encoder.measure_image(path) == encoder.measure_image(content + bytes(row))
        assert tracemalloc.get_traced_memory()[0] < 20 * len(content)
    finally:
        tracemalloc.stop()


def test_a_replaced_file_is_measured_again(tmp_path, encoder):
    sides = [encoder.measure_image(save(noise(side, 32), tmp_path / "a.png")).width for side in (32, 64)]
    assert sides == [32, 64]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
def test_half_a_file_is_named_before_training(tmp_path, encoder, suffix):
    # An end mark in the header, as a thumbnail has, must not pass for the image's own.
    path = save(noise(200, 200), tmp_path / f"half.{suffix}", comment=b"\xff\xd9")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    for use in (encoder.measure_image, encoder.as_seen):
        with pytest.raises(TigonError, match=rf"half\.{suffix} cannot be read"):
            use(path)


@pytest.mark.parametrize(
    ("content", "cause"), [(b"", "is empty"), (b"<html>", "not an image"), (None, "No such file")]
)
def test_a_file_that_is_no_image_is_named(tmp_path, encoder, content, cause):
    if content is not None:
        (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(TigonError, match=rf"a\.jpg .*{cause}"):
        encoder.measure_image(tmp_path / "a.jpg")


@pytest.mark.parametrize("size", [(9000, 9000), (70_000, 1), (60_000, 60_000)])
def test_too_many_pixels_are_refused_from_the_header(tmp_path, encoder, size):
    small = save(noise(4, 4), tmp_path / "a.png").read_bytes()
    chunk = b"IHDR" + struct.pack(">II", *size) + small[24:29]
    with pytest.raises(TigonError, match="limit of 80,000,000 pixels"):
        encoder.measure_image(small[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + small[33:])


def test_too_large_a_file_is_refused(tmp_path, encoder):
    with (tmp_path / "a.jpg").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(TigonError, match="more than the limit of 1,073,741,824"):
        encoder.measure_image(tmp_path / "a.jpg")


def test_the_first_folder_that_has_the_image_wins(tmp_path, encoder):
    folders = [tmp_path / name for name in "abc"]
    for folder in folders[1:]:
        folder.mkdir()
        (folder / "x.png").touch()
    assert encoder.find_image("x.png", folders) == folders[1] / "x.png"
    for name in ("y.png", "y\0.png"):
        with pytest.raises(TigonError, match="set media_dir"):
            encoder.find_image(name, folders)
    with pytest.raises(TigonError, match="yyy"):
        encoder.find_image("y" * 5000, folders)


def test_bytes_and_data_uris_give_the_files_patches(tmp_path, encoder):
    path = save(noise(70, 50), tmp_path / "a.jpg")
    uri = "data:image/jpeg;base64," + base64.encodebytes(path.read_bytes()).decode()
    sources = [
        encoder.find_image(item, [tmp_path]) for item in ("a.jpg", f"file://{path}", path.read_bytes(), uri)
    ]
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(lambda source: encoder.encode([source], [])["pixel_values"], sources)
    assert all(torch.equal(first, other) for other in others)
    with pytest.raises(TigonError, match="base64"):
        encoder.find_image("data:image/png;base64,?!", [])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"patch_size": 14}, r"\(14, 2, 2\), but the model's are \(16, 2, 2\)"),
        ({"do_resize": False}, "do_resize: true"),
        ({"resample": 2}, "bicubic"),
        ({"image_std": [0.5, 0, 0.5]}, "image_std"),
    ],
)
def test_a_processor_that_does_not_fit_is_refused(tmp_path, settings, words):
    with pytest.raises(TigonError, match=words):
        media_encoder(tmp_path, settings)


def test_a_limit_that_the_processor_overrides_is_noted(tmp_path):
    processor = {"size": {"shortest_edge": 65536, "longest_edge": 2**24}}
    assert media_encoder(tmp_path, processor).notes == []
    (note,) = media_encoder(tmp_path, processor, image_max_pixels=4096).notes
    assert note.startswith("image_max_pixels") and "65536" in note
