import struct
from itertools import product

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image, ImageCms

from support.data.media import media_encoder, noise
from tigon.data.media.images import decode_image

RAMP = np.linspace(0, 1, 256)[None]
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
RED_AND_BLUE_SWAPPED = SRGB.replace(b"rXYZ", b"temp").replace(b"bXYZ", b"rXYZ").replace(b"temp", b"bXYZ")


def shown(image, path, **options):
    image.save(path, **options)
    return np.asarray(decode_image(path).as_image())


def icc_profile(space, connection_space, tag, content):
    """A version 2 profile with one tag."""
    header = struct.pack(">I4xI", 144 + len(content), 0x02100000) + b"prtr" + space + connection_space
    header += bytes(12) + b"acsp" + bytes(28) + struct.pack(">3I", 63190, 65536, 54061)
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, tag, 144, len(content)) + content


@pytest.mark.parametrize(
    ("kind", "low", "high"),
    [
        ("f4", 0, 1),
        ("f4", 0, 1.02),
        ("f4", 0, 255),
        ("f4", -1, 1),
        ("f4", 0, 1e-4),
        ("i4", 0, 255),
        ("i4", 0, 65535),
        ("i4", -1024, 3056),
        ("i4", 0, 2**31 - 1),
        ("u2", 0, 65535),
        (">u2", 0, 65535),
        ("u2", 0, 4080),
    ],
)
def test_a_deep_ramp_runs_from_black_to_white(tmp_path, kind, low, high):
    values = low + (high - low) * RAMP
    image = Image.fromarray((values if kind == "f4" else values.round()).astype(kind))
    assert shown(image, tmp_path / "a.tif")[0, :, 0].tolist() == list(range(256))


@pytest.mark.parametrize(
    ("kind", "values", "greys"),
    [
        ("f4", [0.2, 0.4], [51, 102]),
        ("f4", [0.02, 0.02], [5, 5]),
        ("f4", [0, 0], [0, 0]),
        ("f4", [-5, -5], [0, 0]),
        ("f4", [np.nan, -3.4e38, 0.2, np.inf], [0, 0, 51, 255]),
        ("i4", [20, 100], [20, 100]),
        ("u2", [20 * 257, 100 * 257], [20, 100]),
    ],
)
def test_a_dim_deep_image_stays_dim(tmp_path, kind, values, greys):
    assert shown(Image.fromarray(np.array([values], kind)), tmp_path / "a.tif")[0, :, 0].tolist() == greys


def test_a_sixteen_bit_png_keeps_its_transparency(tmp_path):
    image = Image.fromarray(np.array([[0, 100 * 257]], np.uint16))
    assert shown(image, tmp_path / "a.png", transparency=0)[0, :, 0].tolist() == [255, 100]


@pytest.mark.parametrize("name", ["a.png", "a.gif", "a.webp"])
@pytest.mark.parametrize(("inks", "background"), [((0, 0), 255), ((255, 255), 0), ((0, 255), 128)])
def test_a_logo_on_transparency_stays_visible(tmp_path, name, inks, background):
    logo = Image.new("RGBA", (32, 16), (*(inks[0],) * 3, 0))
    for left, ink in zip((4, 20), inks, strict=True):
        logo.paste((ink, ink, ink, 255), (left, 4, left + 8, 12))
    assert shown(logo, tmp_path / name, lossless=True)[8, [0, 8, 24], 0].tolist() == [background, *inks]


def test_a_cut_out_keeps_its_opaque_pixels_and_lands_on_white(tmp_path):
    photo, cut_out = noise(32, 32), Image.new("RGBA", (48, 48))
    photo.paste("white", (4, 4, 28, 28))
    cut_out.paste(photo, (8, 8))
    pixels = shown(cut_out, tmp_path / "a.png")
    np.testing.assert_array_equal(pixels[8:40, 8:40], photo)
    assert (pixels[:8] == 255).all()


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "P"])
@pytest.mark.parametrize("profile", [SRGB, b"damaged"], ids=["srgb", "damaged"])
def test_an_srgb_or_damaged_profile_changes_no_pixel(tmp_path, mode, profile):
    image = noise(32, 32).convert(mode)
    np.testing.assert_array_equal(shown(image, tmp_path / "a.png", icc_profile=profile), image.convert("RGB"))


@pytest.mark.parametrize(("mode", "name"), [("RGB", "a.jpg"), ("RGBA", "a.png"), ("P", "a.png")])
@pytest.mark.parametrize("side", [32, 100])
def test_an_rgb_profile_is_applied_once(tmp_path, mode, name, side):
    Image.new("RGB", (side, side), "red").convert(mode).save(
        tmp_path / name, icc_profile=RED_AND_BLUE_SWAPPED
    )
    seen = media_encoder(tmp_path, image_max_pixels=70 * 70).as_seen(tmp_path / name)
    assert seen.getpixel((9, 9)) == pytest.approx((0, 0, 255), abs=2)


def test_a_grey_profile_is_applied(tmp_path):
    linear = icc_profile(b"GRAY", b"XYZ ", b"kTRC", b"curv" + bytes(8))
    pixels = shown(Image.new("L", (8, 8), 55), tmp_path / "a.png", icc_profile=linear)
    assert pixels[0, 0].tolist() == pytest.approx([128] * 3, abs=1)


def test_a_cmyk_profile_is_applied(tmp_path):
    # In this profile only the black ink shows, so cyan is the white of the paper.
    lab = bytes(value for inks in product((0, 1), repeat=4) for value in (255 - 255 * inks[3], 128, 128))
    identity = struct.pack(">9i", *(65536 * np.eye(3, dtype=int).flatten()))
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + bytes(range(256)) * 4 + lab
    profile = icc_profile(b"CMYK", b"Lab ", b"A2B0", table + bytes(range(256)) * 3)
    pixels = shown(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), tmp_path / "a.jpg", icc_profile=profile)
    assert pixels[0, 0].tolist() == pytest.approx([255] * 3, abs=1)


@pytest.mark.parametrize(("orientation", "degrees"), [(1, 0), (6, -90)])
def test_a_heic_photo_is_read_upright(tmp_path, orientation, degrees):
    stored, exif = Image.new("RGB", (96, 64)), Image.Exif()
    stored.paste("white", (0, 0, 32, 32))
    exif[ExifTags.Base.Orientation] = orientation
    path = tmp_path / "a.heic"
    pillow_heif.encode("RGB", stored.size, stored.tobytes(), path, exif=exif.tobytes())
    upright, encoder = stored.rotate(degrees, expand=True), media_encoder(tmp_path)
    assert encoder.measure_image(path) == (6, *upright.size, orientation != 1)
    np.testing.assert_array_equal(np.asarray(encoder.as_seen(path)) > 127, np.asarray(upright) > 127)
