"""Images and videos as the vision tower's patches. Counting their tokens decodes nothing."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor
from transformers import PreTrainedConfig

from tigon.data.media_files import IMAGES, VIDEOS, Source
from tigon.data.media_options import WithOptions
from tigon.data.pictures import Picture, decode_picture, read_header
from tigon.data.processor import Size, limited_sizes, read_processors
from tigon.data.videos import Clip, decode_frames, evenly_spaced, read_clip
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
    plain = source.source if isinstance(source, WithOptions) else source
    return plain if isinstance(plain, tuple) else (plain,)


@dataclass(frozen=True)
class MediaLimits:
    image_min_pixels: int = 32 * 32
    image_max_pixels: int = 768 * 768
    video_min_pixels: int = 16 * 16  # for each frame
    video_max_pixels: int = 256 * 256
    video_fps: float = 2.0
    video_maxlen: int = 128
    allow_urls: bool = False


class ImageInfo(NamedTuple):
    tokens: int
    width: int  # of the source, upright
    height: int
    rotated: bool  # An EXIF tag turned it.


class VideoInfo(NamedTuple):
    tokens_per_frame: int
    timestamps: tuple[float, ...]  # in seconds, one for each temporal patch


class MediaEncoder:
    """Does what LLaMA-Factory and then the model's processor do. Any thread may call any method."""

    def __init__(self, model_folder: Path, model_config: PreTrainedConfig, limits: MediaLimits) -> None:
        self.limits = limits
        self._folder = model_folder
        self._images, self._videos = read_processors(model_folder, model_config)
        self.notes = list(self._overridden_limits())

    def find_image(self, item: str | bytes, folders: Sequence[Path]) -> ImageSource:
        return IMAGES.find(item, folders, self.limits.allow_urls)

    def find_video(self, item: str | bytes | tuple[str | bytes, ...], folders: Sequence[Path]) -> VideoSource:
        if isinstance(item, str | bytes):
            return VIDEOS.find(item, folders, self.limits.allow_urls)
        return tuple(self.find_image(frame, folders) for frame in item)

    def measure_image(self, source: ImageSource) -> ImageInfo:
        size, rotated = read_header(source)
        return ImageInfo(self._images.tokens(self._image_sizes(size)[-1]), *size, rotated)

    def measure_video(self, source: VideoSource) -> VideoInfo:
        clip, step = self._clip(source), self._videos.temporal_patch
        groups = (clip.times[first : first + step] for first in range(0, len(clip.times), step))
        return VideoInfo(
            self._videos.tokens(self._final_frame_size(clip.size, len(clip.times))),
            tuple((times[0] + times[-1]) / 2 for times in groups),
        )

    def encode(self, images: Sequence[ImageSource], videos: Sequence[VideoSource]) -> dict[str, Any]:
        """Keyword arguments for a Sample."""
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

    def _image_sizes(self, size: Size) -> list[Size]:
        sizes = limited_sizes(size, self.limits.image_min_pixels, self.limits.image_max_pixels)
        return [*sizes, self._images.image_size(sizes[-1])]

    def _image(self, source: ImageSource) -> Picture:
        picture = decode_picture(source)
        return _resized(picture, self._image_sizes(picture.size))

    def _clip(self, source: VideoSource) -> Clip:
        if self._videos.scale != self._images.scale:
            raise TigonError(
                f"In {self._folder}, the video processor's image_mean or image_std differs from the image "
                "processor's. Copy both files from the model's release."
            )
        fps, most = self.limits.video_fps, self.limits.video_maxlen
        if not isinstance(source, tuple):
            return read_clip(source, fps, most)
        if not source:
            raise TigonError("a video's list of frames is empty.")
        indices = evenly_spaced(len(source), most)
        sizes = [read_header(source[index]).size for index in indices]
        return Clip(sizes[0], indices, tuple(index / fps for index in indices))

    def _limited_frame_sizes(self, size: Size) -> list[Size]:
        return limited_sizes(size, self.limits.video_min_pixels, self.limits.video_max_pixels)

    def _final_frame_size(self, size: Size, frames: int) -> Size:
        padded = frames + -frames % self._videos.temporal_patch
        return self._videos.frame_size(self._limited_frame_sizes(size)[-1], padded)

    def _temporal_patches(self, source: VideoSource) -> Iterator[list[Picture]]:
        clip, step = self._clip(source), self._videos.temporal_patch
        if isinstance(source, tuple):
            frames: Iterable[Picture] = (decode_picture(source[index]) for index in clip.indices)
        else:
            frames = decode_frames(source, clip)
        final = self._final_frame_size(clip.size, len(clip.indices))
        group: list[Picture] = []
        for number, frame in enumerate(frames):
            # A file tells only with its frames that it was filmed sideways. The token count is the same.
            if number == 0 and frame.size == clip.size[::-1]:
                final = Size(final.height, final.width)
            group.append(_resized(frame, [*self._limited_frame_sizes(frame.size), final]))
            if len(group) == step:
                yield group
                group = []
        if group:
            yield group + group[-1:] * (step - len(group))

    def _patches(self, items: Iterable[Iterable[list[Picture]]]) -> tuple[Tensor, Tensor]:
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
        if limits.image_max_pixels < images.min_pixels:
            yield (
                f"image_max_pixels: images shrink to {limits.image_max_pixels} pixels, but the model's "
                f"processor then enlarges them to its own minimum, {images.min_pixels} (shortest_edge in "
                "preprocessor_config.json)"
            )
        if limits.image_min_pixels > images.max_pixels:
            yield (
                f"image_min_pixels: images grow to {limits.image_min_pixels} pixels, but the model's "
                f"processor then shrinks them to its own maximum, {images.max_pixels} (longest_edge in "
                "preprocessor_config.json)"
            )
        asked = limits.video_max_pixels * limits.video_maxlen
        if asked > max(videos.max_pixels, MediaLimits.video_max_pixels * MediaLimits.video_maxlen):
            yield (
                f"video_max_pixels: the model's processor shrinks a video's frames further if together they "
                f"pass {videos.max_pixels} pixels (longest_edge in video_preprocessor_config.json)"
            )


def _resized(picture: Picture, sizes: Sequence[Size]) -> Picture:
    """`sizes` starts with the picture's own. LLaMA-Factory uses Pillow, and the processor torch."""
    for size in sizes[1:-1]:
        picture = picture.resized(size, as_torch=False)
    return picture.resized(sizes[-1], as_torch=True)
