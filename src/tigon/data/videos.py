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


class Clip(NamedTuple):
    size: Size
    indices: tuple[int, ...]  # of the frames that are taken
    times: tuple[float, ...]  # theirs, in seconds from the first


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
        ticks = _indexed_ticks(stream, file_size, what) or _scanned_ticks(container, stream, what)
        if not ticks or not size.area:
            raise TigonError(f"{what} has no frames.")
        span = ticks[-1] - ticks[0]
        length = span + span // max(1, len(ticks) - 1)
        seconds = float((stream.duration or length) * stream.time_base)
        if not stream.duration and stream.average_rate and _is_steady(ticks, jitter=1):
            seconds = float(len(ticks) / stream.average_rate)  # The ticks may be rounded.
        indices = evenly_spaced(len(ticks), min(most_frames, max(1, math.floor(seconds * fps))))
        return Clip(size, indices, tuple(float((ticks[i] - ticks[0]) * stream.time_base) for i in indices))


def decode_frames(source: Source, indices: Sequence[int]) -> Iterator[Picture]:
    wanted, decoded = set(indices), 0
    with _opened(source) as (container, stream, _):
        for decoded, frame in enumerate(islice(container.decode(stream), indices[-1] + 1), start=1):
            if decoded - 1 in wanted:
                pixels = np.ascontiguousarray(frame.to_ndarray(format="rgba")).view(np.int32)[..., 0]
                degrees = round(getattr(frame, "rotation", 0)) % 360
                yield Picture(torch.from_numpy(pixels), _ORIENTATION_OF_DEGREES.get(degrees, 1))
    if decoded <= indices[-1]:
        raise TigonError(
            f"{VIDEOS.describe(source)} is damaged: it lists {indices[-1] + 1:,} frames or more, "
            f"but only {decoded:,} can be decoded."
        )


def _indexed_ticks(stream: Any, file_size: int, what: str) -> list[int]:
    """The frames' times from the file's index, if that tells them."""
    index = getattr(stream, "index_entries", ())  # Older releases of PyAV do not show it.
    if not stream.frames or len(index) != stream.frames:
        return []
    last = index[len(index) - 1]
    if last.pos + last.size > file_size:
        raise TigonError(f"{what} is truncated: its index lists frames past its end.")
    ticks = [entry.timestamp for entry in index if not entry.is_discard]
    # An index has the times of decoding. They follow those of showing only at a steady rate.
    return ticks if _is_steady(ticks) else []


def _scanned_ticks(container: Any, stream: Any, what: str) -> list[int]:
    """The frames' times from their packets, which are read but not decoded."""
    ticks: list[int] = []
    following = 0
    for packet in container.demux(stream):
        if packet.size and not packet.is_discard:
            ticks.append(next(tick for tick in (packet.pts, packet.dts, following) if tick is not None))
            following = ticks[-1] + (packet.duration or 1)
            _check_length(len(ticks), what)
    return sorted(ticks)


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
        file_size = file.seek(0, os.SEEK_END)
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
