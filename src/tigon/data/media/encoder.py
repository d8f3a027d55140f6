"""Images and videos as the vision tower's patches. Counting their tokens decodes nothing."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import sub
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig

from tigon.data.media.files import IMAGES, VIDEOS, Source
from tigon.data.media.frame_sampling import Sampling, sample_list
from tigon.data.media.images import RgbImage, check_size, decode_image, read_header, upright_size
from tigon.data.media.options import (
    MediaOptions,
    WithOptions,
    read_options,
    run_options,
    split_options,
    with_options,
)
from tigon.data.media.processor import Size, limited_sizes, read_processors
from tigon.data.media.videos import Clip, decode_frames, read_clip
from tigon.errors import TigonError
from tigon.ops.library import kernels

# An item is an image or a video as a row names it. A source is an item that has been found.
ImageItem = str | bytes | WithOptions[str | bytes]
PlainVideoItem = str | bytes | tuple[str | bytes, ...]
VideoItem = PlainVideoItem | WithOptions[PlainVideoItem]
ImageSource = Source | WithOptions[Source]
PlainVideo = Source | tuple[Source, ...]
VideoSource = PlainVideo | WithOptions[PlainVideo]


def files_of(source: VideoSource) -> tuple[Source, ...]:
    """The paths or bytes that an image or a video is read from."""
    plain, _ = _split_video(source)
    return plain if isinstance(plain, tuple) else (plain,)


@dataclass(frozen=True)
class MediaLimits:
    """The run's limits on the size of images and on the sampling of videos."""

    image_min_pixels: int = 32 * 32
    image_max_pixels: int = 768 * 768
    video_min_pixels: int = 16 * 16  # The video limits apply to each frame.
    video_max_pixels: int = 256 * 256
    video_fps: float = 2.0
    video_maxlen: int = 128
    image_options: Mapping[str, float] | None = None  # These hold for every item that does not set its own.
    video_options: Mapping[str, float] | None = None
    allow_urls: bool = False


class ImageInfo(NamedTuple):
    """An image's token count and size, known without decoding it."""

    tokens: int
    width: int  # The size is that of the upright source image.
    height: int
    rotated: bool  # An EXIF tag turned it.


class ShrunkImage(NamedTuple):
    """An image's own size, and the smaller one at which the model sees it."""

    before: Size
    after: Size

    @property
    def scale(self) -> float:
        return self.after.width / self.before.width


class VideoInfo(NamedTuple):
    """A video's token count and timestamps, known without decoding it."""

    tokens_per_frame: int
    timestamps: tuple[float, ...]  # Each temporal patch has one timestamp, in seconds.


class MediaEncoder:
    """Does what LLaMA-Factory and then the model's processor do. Any thread may call any method."""

    def __init__(self, model_folder: Path, model_config: PreTrainedConfig, limits: MediaLimits) -> None:
        self.limits = limits
        self._folder = model_folder
        self._images, self._videos = read_processors(model_folder, model_config)
        self._image_options = run_options(limits.image_options, "image")
        self._video_options = run_options(limits.video_options, "video")
        self.notes = list(self._overridden_limits())

    def find_image(self, item: ImageItem, folders: Sequence[Path]) -> ImageSource:
        plain, own = (item.source, item.options.to_json()) if isinstance(item, WithOptions) else (item, {})
        options = read_options(own, "image", "an image, with image_options,", self._image_options)
        return with_options(IMAGES.find(plain, folders, self.limits.allow_urls), options)

    def find_video(self, item: VideoItem, folders: Sequence[Path]) -> VideoSource:
        plain, own = (item.source, item.options.to_json()) if isinstance(item, WithOptions) else (item, {})
        options = read_options(own, "video", "a video, with video_options,", self._video_options)
        return with_options(self._find_plain_video(plain, folders), options)

    def measure_image(self, source: ImageSource) -> ImageInfo:
        file, options = _split_image(source)
        size, rotated = read_header(file)
        return ImageInfo(self._images.tokens(self._image_sizes(size, options)[-1]), *size, rotated)

    def shrunk(self, images: Iterable[ImageSource]) -> tuple[ShrunkImage, ...]:
        """Returns the images that lose more of their size than rounding to whole tokens explains."""
        headers = ((read_header(file).size, options) for file, options in map(_split_image, images))
        resized = (ShrunkImage(size, self._image_sizes(size, options)[-1]) for size, options in headers)
        rounding = self._images.patch * self._images.merge / 2
        return tuple(each for each in resized if max(map(sub, each.before, each.after)) > rounding)

    def measure_video(self, source: VideoSource) -> VideoInfo:
        video, options = _split_video(source)
        clip, step = self._clip(video, options), self._videos.temporal_patch
        groups = (clip.times[first : first + step] for first in range(0, len(clip.times), step))
        return VideoInfo(
            self._videos.tokens(self._final_frame_size(clip.size, len(clip.times), options)),
            tuple((times[0] + times[-1]) / 2 for times in groups),
        )

    def encode(self, images: Sequence[ImageSource], videos: Sequence[VideoSource]) -> dict[str, Any]:
        """Decodes the media, and returns their patches and grids as keyword arguments of a `Sample`."""
        fields: dict[str, Any] = {"pixel_scale": self._images.scale} if images or videos else {}
        if images:
            fields["pixel_values"], fields["image_grid_thw"] = self._patches(
                [[self._image(source)]] for source in images
            )
        if videos:
            fields["pixel_values_videos"], fields["video_grid_thw"] = self._patches(
                map(self._temporal_patches, videos)
            )
        return fields

    def as_seen(self, source: ImageSource) -> Image.Image:
        return self._image(source).as_image()

    def _find_plain_video(self, item: PlainVideoItem, folders: Sequence[Path]) -> PlainVideo:
        if isinstance(item, str | bytes):
            return VIDEOS.find(item, folders, self.limits.allow_urls)
        return tuple(IMAGES.find(frame, folders, self.limits.allow_urls) for frame in item)

    def _image_sizes(self, size: Size, options: MediaOptions) -> list[Size]:
        limits = self.limits.image_min_pixels, self.limits.image_max_pixels
        if options.sets_size:
            final = self._images.size_from_options(size, options, limits)
            check_size(final, "an image, resized as its options ask,")
            return [
                size,
                final,
                final,
            ]  # qwen-vl-utils resizes with Pillow, and leaves the processor nothing.
        sizes = limited_sizes(size, *((0, sys.maxsize) if self._images.holds_limits else limits))
        return [*sizes, self._images.image_size(sizes[-1])]

    def _image(self, source: ImageSource) -> RgbImage:
        file, options = _split_image(source)
        image = decode_image(file)
        return _resized(image, self._image_sizes(image.size, options))

    def _clip(self, source: PlainVideo, options: MediaOptions) -> Clip:
        if self._videos.scale != self._images.scale:
            raise TigonError(
                f"In {self._folder}, the video processor's image_mean or image_std differs from the image "
                "processor's. Copy both files from the model's release."
            )
        sampling = Sampling(
            self.limits.video_fps, self.limits.video_maxlen, options, self._videos.holds_limits
        )
        if not isinstance(source, tuple):
            return read_clip(source, *sampling)
        indices, times = sample_list(len(source), sampling)
        sizes = [read_header(source[index]).size for index in indices]
        return Clip(sizes[0], indices, times)

    def _limited_frame_sizes(self, size: Size) -> list[Size]:
        most = sys.maxsize if self._videos.holds_limits else self.limits.video_max_pixels
        return limited_sizes(size, self.limits.video_min_pixels, most)

    def _final_frame_size(self, size: Size, frames: int, options: MediaOptions) -> Size:
        padded = frames + -frames % self._videos.temporal_patch
        if not options.sets_size:
            return self._videos.frame_size(self._limited_frame_sizes(size)[-1], padded)
        limits = self.limits.video_min_pixels, self.limits.video_max_pixels
        final = self._videos.size_from_options(size, options, limits, padded)
        check_size(final, "a frame, resized as its video's options ask,")
        return final

    def _temporal_patches(self, source: VideoSource) -> Iterator[list[RgbImage]]:
        video, options = _split_video(source)
        clip, step = self._clip(video, options), self._videos.temporal_patch
        if isinstance(video, tuple):
            frames: Iterable[RgbImage] = (decode_image(video[index]) for index in clip.indices)
        else:
            frames = decode_frames(video, clip)
        group: list[RgbImage] = []
        for number, frame in enumerate(frames):
            if number == 0:
                # A file tells only with its frames that it was filmed sideways. The token count is the same.
                size = clip.size if isinstance(video, tuple) else upright_size(clip.size, frame.orientation)
                final = self._final_frame_size(size, len(clip.indices), options)
            sizes = [frame.size] if options.sets_size else self._limited_frame_sizes(frame.size)
            group.append(_resized(frame, [*sizes, final]))
            if len(group) == step:
                yield group
                group = []
        if group:
            yield group + group[-1:] * (step - len(group))

    def _patches(self, items: Iterable[Iterable[list[RgbImage]]]) -> tuple[Tensor, Tensor]:
        """The bytes of all the items' patches, and each item's grid."""
        patch, merge = self._images.patch, self._images.merge
        patches: list[Tensor] = []
        grids = []
        for item in items:
            before = len(patches)
            for frames in item:
                patches.append(kernels.cut_patches([frame.pixels for frame in frames], patch, merge))
                width, height = frames[0].size
            grids.append((len(patches) - before, height // patch, width // patch))
        return torch.cat(patches) if len(patches) > 1 else patches[0], torch.tensor(grids)

    def _overridden_limits(self) -> Iterator[str]:
        limits, images, videos = self.limits, self._images, self._videos
        if limits.image_max_pixels < images.min_pixels and not self._image_options.sets_size:
            yield (
                f"image_max_pixels: images shrink to {limits.image_max_pixels} pixels, but the model's "
                f"processor then enlarges them to its own minimum, {images.min_pixels} (shortest_edge in "
                "preprocessor_config.json)"
            )
        if limits.image_min_pixels > images.max_pixels and not self._image_options.sets_size:
            yield (
                f"image_min_pixels: images grow to {limits.image_min_pixels} pixels, but the model's "
                f"processor then shrinks them to its own maximum, {images.max_pixels} (longest_edge in "
                "preprocessor_config.json)"
            )
        asked = 0 if self._video_options.sets_size else limits.video_max_pixels * limits.video_maxlen
        if asked > max(videos.max_pixels, MediaLimits.video_max_pixels * MediaLimits.video_maxlen):
            yield (
                f"video_max_pixels: the model's processor shrinks a video's frames further if together they "
                f"pass {videos.max_pixels} pixels (longest_edge in video_preprocessor_config.json)"
            )


# mypy cannot infer a union from the generic `split_options`, so these two state its result.
def _split_image(source: ImageSource) -> tuple[Source, MediaOptions]:
    return split_options(source)


def _split_video(source: VideoSource) -> tuple[PlainVideo, MediaOptions]:
    return split_options(source)


def _resized(image: RgbImage, sizes: Sequence[Size]) -> RgbImage:
    """Resizes an image through `sizes`, which start with its own.

    LLaMA-Factory resamples with Pillow, and the processor with torch.
    """
    for size in sizes[1:-1]:
        image = image.resized(size, as_torch=False)
    return image.resized(sizes[-1], as_torch=True)
