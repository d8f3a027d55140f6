import json

import numpy as np
import pytest

from support.data.media import media_encoder, noise, numbered, numbers_seen, pillow_resized, write_video
from tigon.data.media.encoder import files_of
from tigon.data.media.options import OPTION_KEYS, MediaOptions, WithOptions, read_options
from tigon.errors import TigonError


def given(source, kind="video", **fields):
    return WithOptions(source, read_options(fields, kind, "the part"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("media")
    for name in ("a.mp4", "a.mkv"):
        write_video(folder / name, numbered(40, (320, 240)), keys="keyint=10")
    noise(300, 200).save(folder / "a.png")
    for number, image in enumerate(numbered(8)):
        image.save(folder / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def encoder(folder):
    """The processor's own minimum is that of the released models, which a row's options override."""
    return media_encoder(folder, {"size": {"shortest_edge": 65536, "longest_edge": 2**24}})


def test_options_are_read_from_text_and_survive_json():
    options = read_options({"type": "video", "fps": "0.5", "max_frames": 8.0, "nframes": None}, "video", "it")
    assert options.to_json() == {"fps": 0.5, "max_frames": 8}
    assert {MediaOptions.from_json(json.loads(json.dumps(options.to_json())))} == {options}
    assert OPTION_KEYS["video"] == MediaOptions.__dataclass_fields__.keys()


def test_a_part_overrides_its_row():
    row = read_options({"fps": 1, "max_frames": 4, "max_pixels": 4096}, "video", "the row")
    assert read_options({"nframes": 6}, "video", "it", row) == MediaOptions(nframes=6, max_pixels=4096)
    assert read_options({}, "image", "it", row) == MediaOptions(max_pixels=4096)


@pytest.mark.parametrize(
    "fields",
    [
        {"nframes": 2.5},
        {"fps": 0},
        {"fps": True},
        {"fps": "fast"},
        {"max_pixels": float("inf")},
        {"video_start": -1},
        {"nframes": 4, "fps": 1},
        {"resized_height": 64},
        {"min_pixels": 9, "max_pixels": 8},
        {"video_start": 2, "video_end": 1},
    ],
)
def test_a_wrong_option_is_refused_by_name(fields):
    with pytest.raises(TigonError, match=f"`{next(iter(fields))}`"):
        read_options(fields, "video", "the part")


@pytest.mark.parametrize(
    ("fields", "size"),
    [
        ({"max_pixels": 10_000}, (96, 64)),
        ({"max_pixels": 10**7}, (288, 192)),
        ({"max_pixels": 1}, (32, 32)),
        ({"min_pixels": 240_000}, (608, 416)),
        ({"min_pixels": 960_000}, (1216, 800)),
        ({"resized_height": 280, "resized_width": 70, "max_pixels": 1024}, (64, 288)),
    ],
)
def test_an_image_is_resized_once_as_its_options_say(folder, encoder, fields, size):
    source = encoder.find_image(given("a.png", "image", **fields), [folder])
    assert files_of(source) == (folder / "a.png",)
    assert encoder.measure_image(source) == (size[0] * size[1] // 1024, 300, 200, False)
    np.testing.assert_array_equal(encoder.as_seen(source), pillow_resized(noise(300, 200), size))


@pytest.mark.parametrize(
    ("fields", "grid"),
    [
        ({"nframes": 4, "max_pixels": 4096, "min_pixels": 1024}, [2, 2, 4]),
        ({"max_pixels": 10**6}, [4, 16, 20]),
        ({"total_pixels": 4 * 20_000}, [4, 6, 10]),
        ({"resized_height": 64, "resized_width": 128}, [4, 4, 8]),
    ],
)
def test_a_video_is_resized_as_its_options_say(folder, encoder, fields, grid):
    source = encoder.find_video(given("a.mp4", **fields), [folder])
    assert encoder.encode([], [source])["video_grid_thw"].tolist() == [grid]
    tokens, times = encoder.measure_video(source)
    assert (len(times), 4 * tokens) == (grid[0], grid[1] * grid[2])


def test_a_given_size_is_that_of_the_upright_video(tmp_path, encoder):
    path = write_video(tmp_path / "a.mp4", numbered(2, (96, 64)), degrees=90)
    encoded = encoder.encode([], [given(path, resized_height=64, resized_width=128)])
    assert encoded["video_grid_thw"].tolist() == [[1, 4, 8]]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize(
    ("fields", "numbers"),
    [
        ({"nframes": 6}, [0, 8, 16, 23, 31, 39]),
        ({"nframes": 5}, [0, 13, 26, 39]),
        ({"fps": 1.75}, [0, 8, 16, 23, 31, 39]),
        ({"fps": 0.1}, [0, 13, 26, 39]),
        ({"fps": 0.1, "min_frames": 2}, [0, 39]),
        ({"max_frames": 3}, [0, 39]),
        ({"video_start": 2.95}, [30, 33, 36, 39]),
        ({"video_start": 1, "video_end": 1.6}, [10, 12, 14, 16]),
        ({"video_start": 3.6, "video_end": 99}, [36, 37, 38, 39]),
    ],
)
def test_frames_are_chosen_as_the_options_say(folder, encoder, name, fields, numbers):
    source = given(folder / name, max_pixels=1024, **fields)
    assert numbers_seen(encoder, source) == numbers
    assert encoder.measure_video(source).timestamps == pytest.approx(
        np.reshape(numbers, (-1, 2)).mean(1) / 10
    )


def test_a_segment_of_a_variable_rate_starts_with_the_frame_on_screen(tmp_path, encoder):
    path = write_video(tmp_path / "a.mkv", numbered(6), ticks=[0, 1, 2, 50, 51, 90])
    source = given(path, video_start=3, video_end=6, nframes=4)
    assert numbers_seen(encoder, source) == [2, 2, 3, 4]
    assert encoder.measure_video(source).timestamps == (3.5, 5.5)


@pytest.mark.parametrize(
    ("fields", "numbers", "rate"),
    [
        ({"sample_fps": "1"}, range(8), 1),
        ({"fps": 4}, range(8), 4),
        ({"sample_fps": 1, "raw_fps": 10}, range(8), 10),
        ({"sample_fps": 4, "fps": 1}, [0, 7], 4),
        ({"nframes": 4}, [0, 2, 5, 7], 2),
        ({"video_start": 1, "video_end": 2.5}, [2, 3, 4, 5], 2),
    ],
)
def test_a_list_of_frames_follows_its_options(folder, encoder, fields, numbers, rate):
    source = encoder.find_video(given(tuple(f"{number}.png" for number in range(8)), **fields), [folder])
    assert len(files_of(source)) == 8
    assert numbers_seen(encoder, source) == list(numbers)
    assert encoder.measure_video(source)[1] == pytest.approx(np.reshape(numbers, (-1, 2)).mean(1) / rate)


@pytest.mark.parametrize("fields", [{"nframes": 41}, {"video_start": 5}, {"sample_fps": 1}, {"raw_fps": 30}])
def test_an_option_that_the_video_cannot_meet_is_refused_by_name(folder, encoder, fields):
    with pytest.raises(TigonError, match=f"`{next(iter(fields))}`"):
        encoder.measure_video(given(folder / "a.mp4", **fields))


def test_the_runs_options_hold_for_an_item_that_sets_none(tmp_path):
    encoder = media_encoder(tmp_path, image_options={"resized_width": 64, "resized_height": 96})
    noise(320, 320).save(tmp_path / "a.png")
    own = WithOptions("a.png", MediaOptions(max_pixels=128 * 128))
    tokens = [encoder.measure_image(encoder.find_image(item, [tmp_path])).tokens for item in ("a.png", own)]
    assert tokens == [6, 16]
    with pytest.raises(TigonError, match="image_options has no `nframes`"):
        media_encoder(tmp_path, image_options={"nframes": 2})
