import os
import shutil
from itertools import islice

import pytest
from PIL import Image

from support.data.jobs import chat_row, write_rows
from tigon.data import fingerprint
from tigon.data.batching import windows
from tigon.data.batching.order import StepOrder
from tigon.data.readers.sources import find_sources
from tigon.errors import TigonError

ROWS = [chat_row(f"Q{number}", "A") for number in range(40)]


def of_file(path, **options):
    return fingerprint.fingerprint_files(find_sources([str(path)], path.parent), **options)


@pytest.mark.parametrize("streaming", [False, True])
def test_any_changed_row_changes_it(opened, monkeypatch, streaming):
    monkeypatch.setattr(windows, "IN_MEMORY_ROWS", 2)
    monkeypatch.setattr(windows, "CHECKED_ROWS", 2)
    variants = [
        ROWS,
        *([*ROWS[:n], chat_row(f"Q{n}", "B"), *ROWS[n + 1 :]] for n in (9, 39)),
        ROWS[:-1],
        ROWS,
    ]
    found = [str(opened(*rows, streaming=streaming, max_steps=1).data.fingerprint) for rows in variants]
    assert found[0] == found[-1] and len(set(found)) == len(found) - 1


def test_swapped_image_files_change_it(opened, tmp_path):
    for name, colour in (("a.png", "red"), ("b.png", "blue")):
        Image.new("RGB", (64, 64), colour).save(tmp_path / name)
    rows = [chat_row("<image>", name, images=[name]) for name in ("a.png", "b.png")]
    before = opened(*rows).data.fingerprint
    for source, target in (("a.png", "c.png"), ("b.png", "a.png"), ("c.png", "b.png")):
        (tmp_path / source).rename(tmp_path / target)
    assert opened(*rows).data.fingerprint != before


def test_a_copy_or_a_cache_of_the_data_has_the_same_one(opened, tmp_path):
    expected = opened(*ROWS).data.fingerprint
    assert opened(*ROWS, tokenized_path=tmp_path / "cache").data.fingerprint == expected
    copy = shutil.copyfile(tmp_path / "rows.jsonl", tmp_path / "copy.jsonl")
    assert opened(dataset=copy).data.fingerprint == expected


def test_a_large_file_is_read_again_only_once_it_has_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(fingerprint, "_REMEMBERED_FROM_BYTES", 0)
    path = write_rows(tmp_path / "rows.jsonl", ROWS)
    first = of_file(path)
    monkeypatch.setattr(fingerprint, "_BLOCK_BYTES", 0)  # A file that is read now seems empty.
    assert of_file(path) == first
    os.utime(path, (0, 0))
    assert of_file(path) != first


def test_a_huge_stream_is_sampled(tmp_path):
    with (path := tmp_path / "rows.jsonl").open("wb") as file:
        file.truncate(2**40)  # Reading it whole would outlast the test's time limit.
    first = of_file(path, streaming=True)
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"x")
    assert of_file(path, streaming=True) != first


def test_a_stream_goes_on_only_after_the_rows_that_it_trained_on(opened):
    def steps(rows, after=None):
        job = opened(*rows, streaming=True, max_steps=9, buffer_size=8)
        return list(islice(StepOrder(job.data.training, 4, 1).steps(after), 5))

    position = steps(ROWS)[-1].position
    assert steps(ROWS, position)[0].number == 6
    with pytest.raises(TigonError, match="the stream's rows are not those that it has trained on"):
        steps([chat_row("Q", "Changed"), *ROWS[1:]], position)
