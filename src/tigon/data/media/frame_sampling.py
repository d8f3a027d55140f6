"""Chooses the frames of a video that the model sees, evenly in time."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from tigon.data.media.options import MediaOptions
from tigon.errors import TigonError

_QWEN_MIN_FRAMES = 4
_PROCESSOR_MIN_FRAMES = 2
_ROUNDING_SECONDS = 0.001  # Matroska and FLV round each frame's time to a millisecond.
_JITTER_SECONDS = 0.1  # A few dropped frames do not make a rate variable.
_EPSILON = 1e-6


class Sampling(NamedTuple):
    """The run's settings, and the row's options, which take precedence."""

    fps: float
    max_frames: int
    options: MediaOptions
    as_processor: bool = False  # Without options, follow the stock video processor, not LLaMA-Factory.


class SampledFrames(NamedTuple):
    """The indices and times of the frames that are taken from a video."""

    indices: tuple[int, ...]  # A frame that stays on screen for long is chosen more than once.
    times: tuple[float, ...]  # Seconds since the video's first frame.


def sample_file(
    ticks: Sequence[int], time_base: Fraction, seconds: float, sampling: Sampling, what: str
) -> SampledFrames:
    """Chooses frames from a video file.

    `ticks` gives the time at which each frame appears, from 0, and `seconds` the video's duration.
    """
    options = sampling.options
    for key, rate in (("sample_fps", options.sample_fps), ("raw_fps", options.raw_fps)):
        if rate not in (None, options.fps or sampling.fps):
            raise TigonError(f"`{key}` is the rate of a list of frames, but {what} is a file. Use `fps`.")
    times = np.array(ticks, np.float64) * time_base.numerator / time_base.denominator
    if not _has_constant_rate(times):
        return _sample_by_time(times, seconds, sampling, what)
    window = _window(times, options, what)
    count = _frame_count(seconds * (len(window) / len(times)), len(window), sampling, what)
    indices = _spread(window, count, sampling)
    return SampledFrames(indices, tuple(times[list(indices)].tolist()))


def sample_list(length: int, sampling: Sampling) -> SampledFrames:
    """The frames of a list were already sampled, so all are taken unless a limit or an option says less."""
    options, what = sampling.options, "the video's list of frames"
    if not length:
        raise TigonError(f"{what} is empty.")
    rate = options.raw_fps or options.sample_fps or options.fps or sampling.fps
    window = _window(np.arange(length) / rate, options, what)
    if options.nframes:
        count = _frame_count(len(window) / rate, len(window), sampling, what)
    else:
        at_rate = math.floor(len(window) * (options.fps or rate) / rate + _EPSILON)
        count = min(max(at_rate, options.min_frames or 1), _max_frames(sampling), len(window))
    indices = _spread(window, count, sampling)
    return SampledFrames(indices, tuple(index / rate for index in indices))


def _has_constant_rate(times: NDArray[np.float64]) -> bool:
    even = np.linspace(0, times[-1], len(times))
    return bool(np.abs(times - even).max() <= max(_JITTER_SECONDS, times[-1] / len(times) / 2))


def _sample_by_time(
    times: NDArray[np.float64], seconds: float, sampling: Sampling, what: str
) -> SampledFrames:
    """Takes the frame that is on screen at each of some evenly spaced moments."""
    options, steps = sampling.options, np.diff(times)
    seconds = max(seconds, times[-1])
    last = max(times[-1], seconds - float(np.median(steps)))  # The last frame may stay on screen, too.
    start, end = options.video_start or 0, min(options.video_end or math.inf, seconds)
    if start >= end:
        raise _empty_window(options, seconds, what)
    # Sampling faster than the video's highest rate would only repeat frames.
    available = math.floor((end - start) / steps[steps > 0].min()) + 1
    count = _frame_count(end - start, available, sampling, what)
    moments = np.linspace(start, last if start < last < end else end, count)
    indices = np.searchsorted(times, moments + _EPSILON, side="right") - 1
    return SampledFrames(tuple(indices.tolist()), tuple(moments.tolist()))


def _window(times: NDArray[np.float64], options: MediaOptions, what: str) -> range:
    """The frames that appear between `video_start` and `video_end`, both included."""
    first = np.searchsorted(times, (options.video_start or 0) - _ROUNDING_SECONDS / 2)
    stop = np.searchsorted(times, (options.video_end or math.inf) + _ROUNDING_SECONDS / 2)
    if first >= stop:
        raise _empty_window(options, times[-1], what)
    return range(first, stop)


def _empty_window(options: MediaOptions, seconds: float, what: str) -> TigonError:
    until = f"`video_end` {options.video_end}" if options.video_end else "its end"
    return TigonError(
        f"{what} ends at {seconds:.2f} seconds, and has no frame from `video_start` "
        f"{options.video_start} to {until}. Give both in seconds from the start of the video."
    )


def _frame_count(seconds: float, available: int, sampling: Sampling, what: str) -> int:
    """The number of frames to take. A row's options count them in whole pairs, as qwen-vl-utils does."""
    options = sampling.options
    if not options.sets_sampling:
        least = _PROCESSOR_MIN_FRAMES if sampling.as_processor else 1
        return min(max(least, math.floor(seconds * sampling.fps)), sampling.max_frames, available)
    if options.nframes:
        if options.nframes > available:
            raise TigonError(
                f"`nframes` is {options.nframes}, but {what} has only {available} to take. "
                "Lower it, or use `fps` with `max_frames`."
            )
        return min(max(1, 2 * round(options.nframes / 2)), available)
    least = 2 * math.ceil((options.min_frames or _QWEN_MIN_FRAMES) / 2)
    at_rate = seconds * (options.fps or sampling.fps) + _EPSILON
    return max(1, 2 * math.floor(min(max(at_rate, least), _max_frames(sampling), available) / 2))


def _max_frames(sampling: Sampling) -> int:
    least = sampling.options.min_frames or 0
    return sampling.options.max_frames or max(sampling.max_frames, least + least % 2)


def _spread(window: range, count: int, sampling: Sampling) -> tuple[int, ...]:
    """Spaces frame positions evenly.

    LLaMA-Factory rounds them down, and the others round to the nearest frame.
    """
    if sampling.options.sets_sampling:  # qwen-vl-utils computes in fp32, which decides the ties.
        return tuple(torch.linspace(window[0], window[-1], count, dtype=torch.float32).round().int().tolist())
    positions = np.linspace(window[0], window[-1], count)
    return tuple((positions.round() if sampling.as_processor else positions).astype(int).tolist())
