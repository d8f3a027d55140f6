import numpy as np
import pytest
from PIL import ExifTags, Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tigon.data.images import ImageEncoder, find_image, load_rgb
from tigon.errors import TigonError

UPRIGHT = np.random.default_rng(0).integers(0, 256, (6, 4, 3), dtype=np.uint8)
# How a camera stores that picture under each EXIF orientation.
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


def encoder(min_pixels=32 * 32, max_pixels=128 * 128):
    processor = Qwen2VLImageProcessorPil(size={"shortest_edge": 1024, "longest_edge": 2**24}, patch_size=16)
    return ImageEncoder(processor, 0, min_pixels, max_pixels)


@pytest.mark.parametrize("orientation", STORED)
def test_a_photo_is_turned_upright(tmp_path, orientation):
    path = save(Image.fromarray(STORED[orientation].copy()), tmp_path / "a.png", orientation)
    np.testing.assert_array_equal(load_rgb(path), UPRIGHT)


@pytest.mark.parametrize(
    ("mode", "ink", "options"),
    [("RGBA", (0, 0, 0, 255), {}), ("LA", (0, 255), {}), ("P", 1, {"transparency": 0})],
)
def test_black_ink_on_transparent_black_lands_on_white(tmp_path, mode, ink, options):
    image = Image.new(mode, (2, 1))
    if mode == "P":
        image.putpalette([0] * 6)
    image.putpixel((1, 0), ink)
    pixels = np.asarray(load_rgb(save(image, tmp_path / "a.png", **options)))
    assert pixels.tolist() == [[[255, 255, 255], [0, 0, 0]]]


def test_sixteen_bit_grey_is_scaled_not_clipped(tmp_path):
    ramp = Image.fromarray(np.array([[0, 257, 128 * 257, 65535]], dtype=np.uint16))
    assert np.asarray(load_rgb(save(ramp, tmp_path / "a.png")))[0, :, 0].tolist() == [0, 1, 128, 255]


@pytest.mark.parametrize("size", [(1, 1), (3, 3), (31, 639), (2048, 9), (1, 9000), (300, 168), (1700, 2200)])
@pytest.mark.parametrize("orientation", [1, 6])
def test_the_header_tells_how_many_tokens_decoding_gives(tmp_path, size, orientation):
    path = save(Image.new("RGB", size), tmp_path / "a.jpg", orientation)
    patches, grids = encoder().encode([path])
    assert 4 * encoder().count_tokens(path) == len(patches) == grids.prod()


@pytest.mark.parametrize(("side", "tokens"), [(8, 4), (96, 9), (1000, 16)])
def test_images_are_scaled_into_the_pixel_limits(tmp_path, side, tokens):
    path = save(Image.new("RGB", (side, side)), tmp_path / "a.png")
    assert encoder(min_pixels=64 * 64, max_pixels=128 * 128).count_tokens(path) == tokens


def test_the_first_folder_that_has_the_image_wins(tmp_path):
    folders = [tmp_path / name for name in "abc"]
    for folder in folders[1:]:
        folder.mkdir()
        (folder / "x.png").touch()
    assert find_image("x.png", folders) == folders[1] / "x.png"
    with pytest.raises(TigonError, match="set media_dir"):
        find_image("y.png", folders)
    with pytest.raises(TigonError, match="is a URL"):
        find_image("https://example.invalid/x.png", folders)
