"""Rows from Python read as the same rows in a file do."""

import io

import datasets
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from tigon.data.media.images import decode_image
from tigon.data.readers.python_rows import PythonRows
from tigon.errors import TigonError

ROWS = [{"prompt": f"q{n}", "boxes": [n, n]} for n in range(3)]


class Indexed(torch.utils.data.Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return {"prompt": f"q{index}", "boxes": np.array([index, index])}


class Streamed(torch.utils.data.IterableDataset):
    def __len__(self):
        return 3

    def __iter__(self):
        return iter(ROWS)


def read(given, streaming=False):
    rows = PythonRows("rows", given, streaming=streaming)
    return [row for _, row in rows.stream()] if streaming else [rows.row(n) for n in range(len(rows))]


def pixels(source):
    return np.asarray(decode_image(source).as_image())


@pytest.mark.parametrize("streaming", [False, True])
def test_every_kind_of_dataset_gives_its_rows(streaming):
    table = datasets.Dataset.from_list(ROWS)
    backwards = datasets.Dataset.from_list(ROWS[::-1]).select([2, 1, 0])
    wider = table.add_column("other", [0] * 3).with_format(columns=["prompt", "boxes"])
    stream = table.to_iterable_dataset()
    for given in (ROWS, Indexed(), Streamed(), table, backwards, wider, stream, stream.map(dict)):
        assert read(given, streaming) == ROWS
    shouted = table.with_transform(lambda batch: {"prompt": [text.upper() for text in batch["prompt"]]})
    assert read(shouted, streaming)[1] == {"prompt": "Q1"}


@pytest.mark.parametrize(
    ("mode", "kind"), [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "PNG"), ("F", "TIFF")]
)
def test_a_pil_image_is_the_picture_that_its_file_is(mode, kind, tmp_path):
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(8, 12, 4), dtype=np.uint8))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    (noise if mode in ("RGBA", "P") else noise.convert("RGB")).convert(mode).save(
        path := tmp_path / "image", kind, exif=exif
    )
    with Image.open(path) as image:
        assert read([{"image": image}]) == [{"image": str(path)}]
        image.load()
        assert np.array_equal(pixels(read([{"image": image}])[0]["image"]), pixels(path))


def test_datasets_images_are_not_decoded():
    Image.new("RGB", (4, 4), "red").save(file := io.BytesIO(), "JPEG")
    stored = {"bytes": file.getvalue(), "path": None}
    features = datasets.Features({"images": [datasets.Image()]})
    assert read(datasets.Dataset.from_list([{"images": [stored]}], features)) == [{"images": [stored]}]


def test_the_fingerprint_follows_every_rows_text_and_pixels():
    def fingerprint(text="a", colour="red"):
        rows = [*ROWS, {"prompt": text, "images": [Image.new("RGB", (4, 4), colour)]}]
        return PythonRows("rows", rows, streaming=False).fingerprint()

    assert fingerprint() == fingerprint()
    assert len({fingerprint(), fingerprint(text="b"), fingerprint(colour="blue")}) == 3


def test_a_closed_image_is_a_bad_row():
    (image := Image.new("RGB", (4, 4))).close()
    assert isinstance(read([{"image": image}], streaming=True)[0], TigonError)
