import weakref
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from transformers import Qwen3VLVideoProcessor

from support.data.media import floats, media_encoder, noise, numbered, numbers_seen, shrunk, write_video
from support.data.served import served
from tigon.data.media import encoder as encoder_module
from tigon.data.media import videos
from tigon.errors import TigonError


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mkv", "libx264"),
        ("a.ts", "libx264"),
        ("a.avi", "ffv1"),
        ("a.avi", "libx264"),
        ("a.webm", "vp9"),
    ],
)
def test_frames_are_sampled_once_and_stamped_with_their_true_times(tmp_path, name, codec):
    path, encoder = write_video(tmp_path / name, numbered(40), codec=codec), media_encoder(tmp_path)
    for source in (path, path.read_bytes()):
        assert encoder.measure_video(source) == (4, pytest.approx((0.25, 1.35, 2.45, 3.6)))
        assert numbers_seen(encoder, source) == [0, 5, 11, 16, 22, 27, 33, 39]


@pytest.mark.parametrize(
    ("frames", "limits", "numbers"),
    [
        (40, {"video_fps": 4}, [0, 2, 5, 7, 10, 13, 15, 18, 20, 23, 26, 28, 31, 33, 36, 39]),
        (40, {"video_maxlen": 3}, [0, 19, 39, 39]),
        (3, {"video_fps": 30}, [0, 1, 2, 2]),
        (3, {}, [0, 0]),
        (1, {}, [0, 0]),
    ],
)
def test_the_rate_and_the_frame_limit_choose_the_frames(tmp_path, frames, limits, numbers):
    path, encoder = write_video(tmp_path / "a.mp4", numbered(frames)), media_encoder(tmp_path, **limits)
    assert numbers_seen(encoder, path) == numbers
    assert encoder.measure_video(path).timestamps == pytest.approx(np.reshape(numbers, (-1, 2)).mean(1) / 10)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_rate_is_sampled_evenly_in_time(tmp_path, name):
    ticks = [*range(30), *range(30, 101, 10)]  # Three seconds at 10 frames a second, and seven at 1.
    path, encoder = write_video(tmp_path / name, numbered(38), ticks=ticks), media_encoder(tmp_path)
    times = videos.read_clip(path, 2, 128).times
    assert len(times) == 20 and times == pytest.approx(np.linspace(0, 10, 20))
    on_screen = [sum(tick <= 10 * time for tick in ticks) - 1 for time in times]
    assert numbers_seen(encoder, path) == on_screen
    assert encoder.measure_video(path).timestamps == pytest.approx(np.reshape(times, (-1, 2)).mean(1))


def test_a_last_frame_that_stays_on_screen_is_sampled(tmp_path):
    first, *others = numbered(5)
    first.save(tmp_path / "a.gif", save_all=True, append_images=others, duration=[100, 100, 100, 1700, 2000])
    assert numbers_seen(media_encoder(tmp_path), tmp_path / "a.gif") == [0, 3, 3, 3, 4, 4, 4, 4]


def test_a_dropped_frame_does_not_make_the_rate_variable(tmp_path):
    path = write_video(tmp_path / "a.mkv", numbered(40), 30, ticks=[*range(20), *range(21, 41)])
    assert videos.read_clip(path, 3, 128).indices == (0, 13, 26, 39)


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv", "a.ts", "a.flv"])
def test_a_late_start_time_changes_nothing(tmp_path, name):
    path = write_video(tmp_path / name, numbered(40), ticks=range(500, 540))
    encoder = media_encoder(tmp_path)
    assert numbers_seen(encoder, path) == [0, 5, 11, 16, 22, 27, 33, 39]
    assert encoder.measure_video(path).timestamps == pytest.approx((0.25, 1.35, 2.45, 3.6))


def test_a_recording_that_starts_between_key_frames_is_shown_from_the_first_one(tmp_path):
    whole = write_video(tmp_path / "whole.ts", numbered(40), keys="keyint=10:scenecut=0")
    with av.open(whole) as source, av.open(tmp_path / "a.ts", "w") as cut:
        stream = cut.add_stream_from_template(source.streams.video[0])
        for packet in list(source.demux())[5:-1]:
            packet.stream = stream
            cut.mux(packet)
    encoder = media_encoder(tmp_path)
    assert numbers_seen(encoder, tmp_path / "a.ts") == [10, 15, 21, 27, 33, 39]
    assert encoder.measure_video(tmp_path / "a.ts").timestamps == pytest.approx((0.25, 1.4, 2.6))


def test_joined_transport_streams_play_one_after_the_other(tmp_path):
    halves = numbered(40)[:20], numbered(40)[20:]
    joined = b"".join(write_video(tmp_path / "a.ts", half).read_bytes() for half in halves)
    encoder = media_encoder(tmp_path)
    assert numbers_seen(encoder, joined) == [0, 5, 11, 16, 22, 27, 33, 39]
    assert encoder.measure_video(joined).timestamps == pytest.approx((0.25, 1.35, 2.45, 3.6))


@pytest.mark.parametrize("hidden", [1, 2, 3, 7])
def test_an_edit_list_may_start_at_any_frame(tmp_path, hidden):
    path = write_video(tmp_path / "a.mp4", numbered(20 + hidden), ticks=range(-hidden, 20))
    assert numbers_seen(media_encoder(tmp_path), path) == [hidden + number for number in (0, 6, 12, 19)]


def test_frames_that_an_edit_list_hides_are_not_counted(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered(30), ticks=range(-10, 20))
    assert numbers_seen(media_encoder(tmp_path), path) == [10, 16, 22, 29]


@pytest.mark.parametrize(
    ("most", "numbers", "times"), [(128, [0, 1, 2, 3, 4, 4], (0.25, 1.25, 2)), (2, [0, 4], (1,))]
)
def test_a_list_of_frames_runs_at_the_sampling_rate(tmp_path, most, numbers, times):
    for number, image in enumerate(numbered(5)):
        image.save(tmp_path / f"{number}.png")
    encoder = media_encoder(tmp_path, video_maxlen=most)
    items = ("0.png", "1.png", (tmp_path / "2.png").read_bytes(), "3.png", "4.png")
    source = encoder.find_video(items, [tmp_path])
    assert encoder.measure_video(source) == (4, times)
    assert numbers_seen(encoder, source) == numbers


@pytest.mark.parametrize(
    "settings",
    [
        None,
        {"size": {"shortest_edge": 4096, "longest_edge": 40_000}},
        {"size": {"shortest_edge": 400_000, "longest_edge": 2**24}},
        {"cap_pixels_per_frame": True, "max_video_tokens": 6},
    ],
)
def test_patches_are_those_of_the_models_video_processor(tmp_path, settings):
    path = write_video(tmp_path / "a.mp4", [noise(202, 118, seed) for seed in range(25)])
    encoder = media_encoder(tmp_path, video_processor=settings, video_max_pixels=128 * 128)
    with av.open(path) as container:
        every = [shrunk(frame.to_image(), 128 * 128) for frame in container.decode(video=0)]
    expected = Qwen3VLVideoProcessor.from_pretrained(tmp_path)(
        videos=[[every[number] for number in (0, 6, 12, 18, 24, 24)]],
        do_sample_frames=False,
        return_tensors="pt",
    )
    encoded, (tokens, times) = encoder.encode([], [path]), encoder.measure_video(path)
    assert torch.equal(encoded["video_grid_thw"], expected["video_grid_thw"])
    assert torch.equal(floats(encoded, "pixel_values_videos"), expected["pixel_values_videos"])
    assert 4 * tokens * len(times) == len(expected["pixel_values_videos"])


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("aspect", [1, 2])
def test_a_video_is_stretched_turned_and_mirrored_as_a_player_does(tmp_path, degrees, mirror, aspect):
    stored = Image.new("RGB", (96, 64))
    stored.paste("white", (0, 0, 32, 32))
    encoder = media_encoder(tmp_path)
    path = write_video(tmp_path / "a.mp4", [stored], degrees=degrees, mirror=mirror, aspect=Fraction(aspect))
    shown = stored.resize((96 * aspect, 64)).rotate(degrees, expand=True)
    (ImageOps.mirror(shown) if mirror else shown).save(tmp_path / "upright.png")
    assert encoder.measure_video(path).tokens_per_frame == 6 * aspect
    found, expected = (encoder.encode([], [source]) for source in (path, (tmp_path / "upright.png",)))
    assert torch.equal(found["video_grid_thw"], expected["video_grid_thw"])
    assert torch.equal(found["pixel_values_videos"] > 127, expected["pixel_values_videos"] > 127)


def test_a_video_may_be_turned_by_any_angle(tmp_path):
    stored = Image.new("RGB", (96, 64))
    stored.paste("white", (16, 8, 48, 32))
    path = write_video(tmp_path / "a.mp4", [stored], degrees=30)
    (decoded,) = videos.decode_frames(path, videos.read_clip(path, 2, 9))
    differs = (np.asarray(decoded.as_image()) > 127) != (np.asarray(stored.rotate(30)) > 127)
    assert differs.mean() < 0.01


def test_a_white_logo_in_a_transparent_video_stays_visible(tmp_path):
    logo = Image.new("RGBA", (32, 32))
    logo.paste("white", (8, 8, 24, 24))
    logo.save(path := tmp_path / "a.gif")
    (decoded,) = videos.decode_frames(path, videos.read_clip(path, 2, 9))
    assert np.asarray(decoded.as_image())[[0, 16], [0, 16], 0].tolist() == [0, 255]


def test_measuring_a_steady_mp4_reads_no_packet(tmp_path, monkeypatch):
    monkeypatch.setattr(videos, "_scanned_frames", lambda *_: pytest.fail("read the packets"))
    path = write_video(tmp_path / "a.mp4", numbered(40))
    assert len(media_encoder(tmp_path).measure_video(path).timestamps) == 4


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
@pytest.mark.parametrize("open_groups", [0, 1])
@pytest.mark.parametrize("steady", [True, False])
def test_seeking_finds_the_frames_that_counting_does(tmp_path, monkeypatch, name, open_groups, steady):
    images = [noise(64, 48).rotate(number) for number in range(300)]
    ticks = [number if steady else number + number // 7 for number in range(300)]
    path = write_video(tmp_path / name, images, 30, ticks=ticks, keys=f"keyint=20:open-gop={open_groups}")
    clip = videos.read_clip(path, 2, 9)
    assert tuple(index for index, _ in clip.jumps) == clip.indices[1:]
    with av.open(path) as container:
        expected = [f.to_image() for n, f in enumerate(container.decode(video=0)) if n in clip.indices]
    attempts, attempt = [], videos._chosen_frames
    monkeypatch.setattr(videos, "_chosen_frames", lambda *given: attempts.append(1) or attempt(*given))
    assert [decoded.as_image() for decoded in videos.decode_frames(path, clip)] == expected
    assert len(attempts) == 1
    # Times that no frame has, as when a seek lands too late.
    missed = clip._replace(jumps=(*clip.jumps[:2], *((index, tick + 1) for index, tick in clip.jumps[2:])))
    assert [decoded.as_image() for decoded in videos.decode_frames(path, missed)] == expected


def test_a_frame_that_is_missing_is_named(tmp_path):
    path = write_video(tmp_path / "a.mp4", numbered(10))
    clip = videos.read_clip(path, 2, 9)
    write_video(path, numbered(5))
    with pytest.raises(TigonError, match=r"a\.mp4 is damaged: frame 9 "):
        list(videos.decode_frames(path, clip))


def test_full_size_frames_are_not_held(tmp_path, monkeypatch):
    frames, alive = [], []

    def watched(*arguments):
        for decoded in videos.decode_frames(*arguments):
            frames.append(weakref.ref(decoded.pixels))
            alive.append(sum(frame() is not None for frame in frames))
            yield decoded

    monkeypatch.setattr(encoder_module, "decode_frames", watched)
    path = write_video(tmp_path / "a.mp4", numbered(40, (320, 240)))
    media_encoder(tmp_path, video_fps=10, video_max_pixels=64 * 64).encode([], [path])
    assert len(alive) == 40 and max(alive) <= 2


@pytest.mark.parametrize(
    ("name", "options"), [("a.mp4", {}), ("a.mp4", {"movflags": "faststart"}), ("a.avi", {}), ("a.mkv", {})]
)
def test_half_a_video_is_named_before_training(tmp_path, name, options):
    path = write_video(tmp_path / name, [noise(64, 64, seed) for seed in range(40)], **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(TigonError, match=rf"{name} is cut short"):
        media_encoder(tmp_path).measure_video(path)


def test_what_is_no_video_is_named(tmp_path):
    encoder = media_encoder(tmp_path)
    for source, cause in [
        (b"", "is empty"),
        (b"words" * 99, "is not MP4"),
        (tmp_path / "a", "No such"),
        ((), "empty"),
    ]:
        with pytest.raises(TigonError, match=cause):
            encoder.measure_video(source)


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_too_many_frames_are_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(videos, "MAX_FRAMES", 9)
    with pytest.raises(TigonError, match="limit of 9 frames"):
        media_encoder(tmp_path).measure_video(write_video(tmp_path / name, numbered(10)))


def test_playlists_and_urls_are_not_followed(tmp_path):
    encoder = media_encoder(tmp_path)
    write_video(tmp_path / "a.ts", numbered(10))
    with served(tmp_path) as (url, asked):
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"
        for name, text in [
            ("far.m3u8", playlist.format(f"{url}/a.ts")),
            ("near.m3u8", playlist.format("a.ts")),
            ("list.mp4", "ffconcat version 1.0\nfile a.ts\n"),
        ]:
            (tmp_path / name).write_text(text)
            with pytest.raises(TigonError, match="is not MP4"):
                encoder.measure_video(tmp_path / name)
        with pytest.raises(TigonError, match="is a URL"):
            encoder.find_video(f"{url}/a.ts", [tmp_path])
        assert not asked


def test_a_video_processor_with_another_scale_stops_only_videos(tmp_path):
    encoder = media_encoder(tmp_path, video_processor={"image_mean": [0.1] * 3})
    noise(32, 32).save(path := tmp_path / "a.png")
    assert encoder.measure_image(path).tokens == 1
    with pytest.raises(TigonError, match="image_mean"):
        encoder.measure_video((path,))


def test_a_processor_that_holds_the_limits_takes_the_nearest_frames(tmp_path):
    encoder = media_encoder(tmp_path, video_processor={"tigon_limits": True})
    assert numbers_seen(encoder, write_video(tmp_path / "a.mp4", numbered(40))) == [
        0,
        6,
        11,
        17,
        22,
        28,
        33,
        39,
    ]
    assert numbers_seen(encoder, write_video(tmp_path / "b.mp4", numbered(3))) == [0, 2]
