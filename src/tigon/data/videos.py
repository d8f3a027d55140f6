"""Video files: which frames to take and when they were shown, then those frames one at a time."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from tigon.data.media_files import VIDEOS, Source, cached_by_file
from tigon.data.pictures import MAX_PIXELS, Picture, check_size
from tigon.data.processor import Size
from tigon.errors import TigonError

MAX_FRAMES = 500_000

# FFmpeg also reads playlists and scripts, which name other files and URLs. These formats hold their frames,
# and no protocol is allowed either.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,gif",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_PIXELS),
}
_ORIENTATION_OF_DEGREES = {90: 8, 180: 3, 270: 6}  # anticlockwise
_SEEKABLE = ("mov", "matroska")  # These store when each frame is shown.
_WORTH_A_SEEK = 16  # frames that need no decoding
_MATROSKA, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


class Clip(NamedTuple):
    size: Size
    indices: tuple[int, ...]  # of the frames that are taken
    times: tuple[float, ...]  # theirs, in seconds from the first
    jumps: frozenset[int] = frozenset()  # those that a seek reaches sooner than decoding on does


class _Frame(NamedTuple):
    tick: int
    is_key: bool


def evenly_spaced(total: int, count: int) -> tuple[int, ...]:
    return tuple(np.linspace(0, total - 1, min(total, count)).astype(int).tolist())


@cached_by_file
def read_clip(source: Source, fps: float, most_frames: int) -> Clip:
    """Samples by LLaMA-Factory's rule."""
    what = VIDEOS.describe(source)
    with _opened(source) as (container, stream, file_size):
        size = Size(stream.codec_context.width, stream.codec_context.height)
        check_size(size, what)
        _check_length(stream.frames, what)
        frames = _indexed_frames(stream, file_size, what) or _scanned_frames(container, stream, what)
        if not frames or not size.area:
            raise TigonError(f"{what} has no frames.")
        ticks = [frame.tick - frames[0].tick for frame in frames]
        indices = evenly_spaced(
            len(ticks), min(most_frames, max(1, math.floor(_seconds(stream, ticks) * fps)))
        )
        jumps = frozenset(
            index
            for before, index in pairwise(indices)
            if any(frame.is_key for frame in frames[before + _WORTH_A_SEEK : index + 1])
        )
        times = tuple(float(ticks[index] * stream.time_base) for index in indices)
        return Clip(
            size, indices, times, jumps if container.format.name.startswith(_SEEKABLE) else frozenset()
        )


def decode_frames(source: Source, clip: Clip) -> Iterator[Picture]:
    done = 0
    # A seek can land past its frame. Counting from the start then finds the rest.
    for attempt in (clip, clip._replace(jumps=frozenset())) if clip.jumps else (clip,):
        with _opened(source) as (container, stream, _):
            for frame in islice(_chosen_frames(container, stream, attempt), done, None):
                pixels = np.ascontiguousarray(frame.to_ndarray(format="rgba")).view(np.int32)[..., 0]
                degrees = round(getattr(frame, "rotation", 0)) % 360
                done += 1
                yield Picture(torch.from_numpy(pixels), _ORIENTATION_OF_DEGREES.get(degrees, 1))
        if done == len(clip.indices):
            return
    raise TigonError(f"{VIDEOS.describe(source)} is damaged: frame {clip.indices[done]:,} cannot be decoded.")


def _chosen_frames(container: Any, stream: Any, clip: Clip) -> Iterator[Any]:
    """Stops early if one is not found."""
    frames, position, first_tick = container.decode(stream), 0, 0
    for index, time in zip(clip.indices, clip.times, strict=True):
        if index in clip.jumps:
            tick = first_tick + round(time / stream.time_base)
            container.seek(tick, stream=stream)
            frames = container.decode(stream)
            frame = next((frame for frame in frames if frame.pts is None or frame.pts >= tick), None)
            frame = frame if frame is not None and frame.pts == tick else None
        else:
            frame = next(islice(frames, index - position, None), None)
        if frame is None:
            return
        position, first_tick = index + 1, (frame.pts or 0) if index == 0 else first_tick
        yield frame


def _seconds(stream: Any, ticks: Sequence[int]) -> float:
    if stream.duration:
        return float(stream.duration * stream.time_base)
    if stream.average_rate and _is_steady(ticks, jitter=1):
        return float(len(ticks) / stream.average_rate)  # The ticks may be rounded.
    return float(ticks[-1] * stream.time_base * len(ticks) / max(1, len(ticks) - 1))


def _indexed_frames(stream: Any, file_size: int, what: str) -> list[_Frame]:
    """From the file's index, if that tells their times."""
    index = getattr(stream, "index_entries", ())  # Older releases of PyAV do not show it.
    if not stream.frames or len(index) != stream.frames:
        return []
    last = index[len(index) - 1]
    if last.pos + last.size > file_size:
        raise TigonError(f"{what} is cut short: its index lists frames past its end.")
    frames = [_Frame(entry.timestamp, entry.is_keyframe) for entry in index if not entry.is_discard]
    # An index has the times of decoding. They follow those of showing only at a steady rate.
    return frames if _is_steady([frame.tick for frame in frames]) else []


def _scanned_frames(container: Any, stream: Any, what: str) -> list[_Frame]:
    """From their packets, which are read but not decoded."""
    frames: list[_Frame] = []
    following, is_whole = 0, True
    for packet in container.demux(stream):
        if packet.size and not packet.is_discard:
            tick = next(tick for tick in (packet.pts, packet.dts, following) if tick is not None)
            frames.append(_Frame(tick, packet.is_keyframe))
            following, is_whole = tick + (packet.duration or 1), not packet.is_corrupt
            _check_length(len(frames), what)
    if not is_whole:
        raise TigonError(f"{what} is cut short: its last frame is incomplete.")
    return sorted(frames)


def _declared_size(head: bytes) -> int:
    """What an AVI or Matroska file says that it holds at least. One that was streamed says nothing."""
    if head.startswith(b"RIFF") and head[4:8] != b"\xff" * 4:
        return int.from_bytes(head[4:8], "little")
    _, found, segment = head.partition(_MATROSKA_SEGMENT)
    if not (head.startswith(_MATROSKA) and found and any(segment[:1])):
        return 0
    digits = 9 - segment[0].bit_length()  # A leading 1 marks the number's length.
    unknown = 2 ** (7 * digits) - 1
    size = int.from_bytes(segment[:digits], "big") & unknown
    return 0 if size == unknown else size


def _is_steady(ticks: Sequence[int], jitter: int = 0) -> bool:
    steps = {later - earlier for earlier, later in pairwise(ticks)} or {0}
    return max(steps) - min(steps) <= jitter


def _check_length(frames: int, what: str) -> None:
    if frames > MAX_FRAMES:
        raise TigonError(f"{what} has more than the limit of {MAX_FRAMES:,} frames. Cut it into clips.")


@contextmanager
def _opened(source: Source) -> Iterator[tuple[Any, Any, int]]:
    import av

    what = VIDEOS.describe(source)
    with VIDEOS.open(source) as file:
        declared, file_size = _declared_size(file.read(128)), file.seek(0, os.SEEK_END)
        if file_size < declared:
            raise TigonError(f"{what} is cut short: it has {file_size:,} of its {declared:,} bytes.")
        file.seek(0)
        try:
            container = av.open(file, "r", options=dict(_OPTIONS))
        except (av.FFmpegError, OSError, ValueError) as error:
            raise TigonError(
                f"{what} is cut short, or is not MP4, MOV, MKV, WebM, AVI, MPEG, FLV, WMV, Ogg or GIF."
            ) from error
        with container:
            if not container.streams.video or container.streams.video[0].codec_context is None:
                raise TigonError(f"{what} has no video stream that FFmpeg can decode.")
            try:
                yield container, container.streams.video[0], file_size
            except (av.FFmpegError, OSError) as error:
                raise TigonError(f"{what} cannot be read: {error.strerror}.") from error
