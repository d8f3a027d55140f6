"""Video files: which frames to take and when they were shown, then those frames one at a time."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import dropwhile, groupby, islice, pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from PIL import Image

from tigon.data.media.colours import on_background
from tigon.data.media.files import VIDEOS, Source, cached_by_file
from tigon.data.media.frame_sampling import Sampling, sample_file
from tigon.data.media.images import MAX_PIXELS, RgbImage, check_size
from tigon.data.media.options import NO_OPTIONS, MediaOptions
from tigon.data.media.processor import Size
from tigon.errors import TigonError

MAX_FRAMES = 500_000

# FFmpeg also reads playlists and scripts, which name other files and URLs. These formats hold their frames,
# and no protocol is allowed either.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,gif",
    "protocol_whitelist": "none",
    "max_pixels": str(MAX_PIXELS),
}
# A display matrix (a, b, c, d) shows the stored pixel (x, y) at (ax + cy, bx + dy). EXIF numbers these.
_ORIENTATIONS: dict[tuple[float, ...], int] = {
    (1, 0, 0, 1): 1,
    (-1, 0, 0, 1): 2,
    (-1, 0, 0, -1): 3,
    (1, 0, 0, -1): 4,
    (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6,
    (0, -1, -1, 0): 7,
    (0, -1, 1, 0): 8,
}
_SQUARE_TOLERANCE = 0.01  # Scaling a video to even sides leaves its pixels this far from square.
_DURATION_SLACK_SECONDS = 1
_SEEKABLE = ("mov", "matroska")  # These store when each frame is shown.
_WORTH_A_SEEK = 16  # A seek pays off if it skips this many frames.
_MATROSKA, _MATROSKA_SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"


class Clip(NamedTuple):
    """The frames that are to be taken from a video."""

    size: Size  # The size is in square pixels, before the display matrix turns it.
    indices: tuple[int, ...]  # The frames that are taken. A frame may be taken twice.
    times: tuple[float, ...]  # The time of each, in seconds from the video's first frame.
    # The frames that a seek reaches sooner than decoding on does, as (index, ticks since the first frame).
    jumps: tuple[tuple[int, int], ...] = ()
    first_tick: int | None = None  # This is set if the file begins with frames that cannot be decoded.


class _Frame(NamedTuple):
    tick: int
    is_key: bool


@cached_by_file
def read_clip(
    source: Source,
    fps: float,
    most_frames: int,
    options: MediaOptions = NO_OPTIONS,
    as_processor: bool = False,
) -> Clip:
    """Chooses a file's frames without decoding any."""
    what = VIDEOS.describe(source)
    with _opened(source) as (container, stream, file_size):
        size = Size(_shown_width(stream, stream.codec_context.width), stream.codec_context.height)
        check_size(size, what)
        _check_length(stream.frames, what)
        frames, first_tick = _indexed_frames(stream, file_size, what), None
        if not frames:
            frames, first_tick = _scanned_frames(container, stream, what)
        if not frames or not size.area:
            raise TigonError(f"{what} has no frames.")
        ticks = [frame.tick - frames[0].tick for frame in frames]
        sampling = Sampling(fps, most_frames, options, as_processor)
        indices, times = sample_file(ticks, stream.time_base, _seconds(stream, ticks), sampling, what)
        jumps = tuple(
            (index, ticks[index])
            for before, index in pairwise((0, *indices))
            if container.format.name.startswith(_SEEKABLE)
            and any(frame.is_key for frame in frames[before + _WORTH_A_SEEK : index + 1])
        )
        return Clip(size, indices, times, jumps, first_tick)


def decode_frames(source: Source, clip: Clip) -> Iterator[RgbImage]:
    done = 0
    # A seek can land past its frame. Counting from the start then finds the rest.
    for attempt in (clip, clip._replace(jumps=())) if clip.jumps else (clip,):
        with _opened(source) as (container, stream, _):
            for image in islice(_chosen_frames(container, stream, attempt), done, None):
                done += 1
                yield image
        if done == len(clip.indices):
            return
    raise TigonError(f"{VIDEOS.describe(source)} is damaged: frame {clip.indices[done]:,} cannot be decoded.")


def _chosen_frames(container: Any, stream: Any, clip: Clip) -> Iterator[RgbImage]:
    """Yields the clip's frames, and stops early if one is not found."""
    frames = container.decode(stream)
    if (first_tick := clip.first_tick) is not None:
        frames = dropwhile(lambda frame: frame.pts is not None and frame.pts < first_tick, frames)
    if (frame := next(frames, None)) is None:
        return
    # H.264 can carry the display matrix itself, and then only the first frame has it.
    start, matrix, position, jumps = frame.pts or 0, _display_matrix(frame), 0, dict(clip.jumps)
    for index, repeats in groupby(clip.indices):
        if index in jumps:
            tick = start + jumps[index]
            container.seek(tick, stream=stream)
            frames = container.decode(stream)
            frame = next((frame for frame in frames if frame.pts is None or frame.pts >= tick), None)
            frame = frame if frame is not None and frame.pts == tick else None
        elif index > position:
            frame = next(islice(frames, index - position - 1, None), None)
        if frame is None:
            return
        position, image = index, _as_shown(frame, stream, matrix)
        yield from (image for _ in repeats)


def _shown_width(stream: Any, stored_width: int) -> int:
    aspect = stream.sample_aspect_ratio or 1
    return stored_width if abs(aspect - 1) < _SQUARE_TOLERANCE else max(1, round(stored_width * aspect))


def _display_matrix(frame: Any) -> tuple[float, ...]:
    """The matrix's rotation and mirroring. FFmpeg reports its scaling as the pixels' aspect ratio."""
    from av.sidedata.sidedata import SideDataContainer

    # `frame.side_data` would tie the frame into a reference cycle, which keeps its pixels in memory.
    if (stored := cast(Any, SideDataContainer)(frame).get("DISPLAYMATRIX")) is not None:
        matrix = np.frombuffer(bytes(stored), np.int32).reshape(3, 3)[:2, :2].astype(np.float64)
        if np.linalg.det(matrix):
            return tuple((matrix / np.linalg.norm(matrix, axis=0)).round(2).flatten().tolist())
    return (1, 0, 0, 1)


def _as_shown(frame: Any, stream: Any, matrix: tuple[float, ...]) -> RgbImage:
    width = _shown_width(stream, frame.width)
    stretch = {} if width == frame.width else {"width": width, "interpolation": "BICUBIC"}
    rgba = np.ascontiguousarray(frame.to_ndarray(format="rgba", **stretch))
    has_alpha = frame.format.has_palette or any(part.is_alpha for part in frame.format.components)
    if has_alpha and rgba[..., 3].min() < 255:
        image = RgbImage.from_image(on_background(Image.fromarray(rgba)))
    else:
        image = RgbImage(torch.from_numpy(rgba.view(np.int32)[..., 0]))
    if matrix in _ORIENTATIONS:
        return image._replace(orientation=_ORIENTATIONS[matrix])
    # As FFmpeg's player does, any other angle turns the image about its centre, within the stored frame.
    stored, (a, b, c, d) = image.as_image(), matrix
    x, y = stored.width / 2, stored.height / 2
    inverse = (a, b, x - a * x - b * y, c, d, y - c * x - d * y)
    return RgbImage.from_image(
        stored.transform(stored.size, Image.Transform.AFFINE, inverse, Image.Resampling.BICUBIC)
    )


def _seconds(stream: Any, ticks: Sequence[int]) -> float:
    # The duration that a joined file declares covers only one of its parts.
    if stream.duration and (ticks[-1] - stream.duration) * stream.time_base < _DURATION_SLACK_SECONDS:
        return float(stream.duration * stream.time_base)
    if stream.average_rate and _is_steady(ticks, jitter=1):
        return float(len(ticks) / stream.average_rate)  # The ticks may be rounded.
    last_frame = float(np.median(np.diff(ticks))) if len(ticks) > 1 else 0.0
    return float((ticks[-1] + last_frame) * stream.time_base)


def _indexed_frames(stream: Any, file_size: int, what: str) -> list[_Frame]:
    """Lists the frames from the file's index, if that has their times."""
    index = getattr(stream, "index_entries", ())  # Older releases of PyAV do not show it.
    if not stream.frames or len(index) != stream.frames:
        return []
    last = index[len(index) - 1]
    if last.pos + last.size > file_size:
        raise TigonError(f"{what} is cut short: its index lists frames past its end.")
    frames = [_Frame(entry.timestamp, entry.is_keyframe) for entry in index if not entry.is_discard]
    # An index has the times of decoding. They follow those of showing only at a steady rate.
    return frames if _is_steady([frame.tick for frame in frames]) else []


def _scanned_frames(container: Any, stream: Any, what: str) -> tuple[list[_Frame], int | None]:
    """Lists the frames from their packets, and gives the first one's tick if earlier ones are left out."""
    frames: list[_Frame] = []
    following, end, shift, previous_dts, is_whole = 0, 0, 0, None, True
    first_key: tuple[int, int] | None = None  # The first key frame's place in the list, and its tick.
    for packet in container.demux(stream):
        if not packet.size:
            continue
        tick = next(tick for tick in (packet.pts, packet.dts, following) if tick is not None)
        if packet.dts is not None and container.format.name.startswith("mpeg"):
            if previous_dts is not None and packet.dts < previous_dts:
                shift = end - tick  # MPEG files can be joined end to end, and the clock restarts in each.
            previous_dts = packet.dts
        if first_key is None and packet.is_keyframe:
            first_key = len(frames), tick + shift
        if not packet.is_discard:
            frames.append(_Frame(tick + shift, packet.is_keyframe))
            following, is_whole = tick + (packet.duration or 1), not packet.is_corrupt
            end = max(end, following + shift)
            _check_length(len(frames), what)
    if not is_whole:
        raise TigonError(f"{what} is cut short: its last frame is incomplete.")
    # A recording that starts between key frames is shown from its first key frame.
    place, key_tick = first_key or (0, min(frames, default=(0,))[0])
    shown = sorted(frame for frame in frames[place:] if frame.tick >= key_tick)
    return shown, key_tick if len(shown) < len(frames) else None


def _declared_size(head: bytes) -> int:
    """The least size that an AVI or Matroska file declares. One that was streamed declares none."""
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
