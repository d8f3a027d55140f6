"""Seeded token sequences with images and video, laid out as Qwen3-VL's processor lays them out."""

import math
from dataclasses import dataclass, replace

import torch

from support.families import IMAGE_TOKEN, MULTIMODAL, VIDEO_TOKEN, VISION_END, VISION_START

IGNORED = -100
FIRST_TOKEN = 1
PATCH_WIDTH = 3 * 2 * 16 * 16
MEDIA_KEYS = ("pixel_values", "image_grid_thw", "pixel_values_videos", "video_grid_thw")


@dataclass(frozen=True)
class Visual:
    token: int
    grid: tuple[int, int, int]  # In patches: frames, rows, columns. Each 2 x 2 block becomes a token.


def image(rows, columns):
    return Visual(IMAGE_TOKEN, (1, rows, columns))


def video(frames, rows, columns):
    return Visual(VIDEO_TOKEN, (frames, rows, columns))


@dataclass(frozen=True)
class Chat:
    input_ids: torch.Tensor  # [tokens]
    labels: torch.Tensor  # [tokens], unshifted
    media: dict[str, torch.Tensor]  # Some of MEDIA_KEYS.

    def __len__(self):
        return len(self.input_ids)

    @property
    def labelled(self):
        """The first label does not count: nothing comes before it to predict it."""
        return int((self.labels[1:] != IGNORED).sum())

    def keeping_labels(self, count):
        """The same chat with only its last `count` labels."""
        labels = self.labels.clone()
        places = (labels != IGNORED).nonzero().flatten()
        labels[places[: len(places) - count]] = IGNORED
        return replace(self, labels=labels)


def chat(*parts, seed=0):
    """Each part is a number of text tokens or a `Visual`. Every text token is labelled, even the first."""
    generator = torch.Generator().manual_seed(seed)

    def words(count):
        return torch.randint(FIRST_TOKEN + 1, VISION_START, (count,), generator=generator).tolist()

    ids, media = [], {}
    for part in parts:
        if isinstance(part, int):
            ids += words(part)
            continue
        frames, rows, columns = part.grid
        is_video = part.token == VIDEO_TOKEN
        for _ in range(frames):
            timestamp = words(1) if is_video else []
            ids += [*timestamp, VISION_START, *[part.token] * (rows * columns // 4), VISION_END]
        pixels_key, grid_key = MEDIA_KEYS[2:] if is_video else MEDIA_KEYS[:2]
        pixels = torch.randn(math.prod(part.grid), PATCH_WIDTH, generator=generator)
        media.setdefault(pixels_key, []).append(pixels)
        media.setdefault(grid_key, []).append(torch.tensor([part.grid]))
    input_ids = torch.tensor(ids)
    if isinstance(parts[0], int):
        input_ids[0] = FIRST_TOKEN
    labels = input_ids.masked_fill(input_ids >= VISION_START, IGNORED)
    return Chat(input_ids, labels, {key: torch.cat(tensors) for key, tensors in media.items()})


def mixed_chats(family, seed=0):
    """Three chats of odd lengths: an image; text alone; a video before an image."""
    if family in MULTIMODAL:
        shapes = [(3, image(4, 6), 12), (13,), (2, video(2, 4, 4), 1, image(6, 6), 9)]
    else:
        shapes = [(23,), (13,), (37,)]
    first, second, third = (chat(*parts, seed=3 * seed + index) for index, parts in enumerate(shapes))
    return [first.keeping_labels(9), second, third]


def continuing(*chats):
    """Joins the chats into one, in which only the last has labels."""
    labels = [torch.full_like(each.labels, IGNORED) for each in chats[:-1]] + [chats[-1].labels]
    media = {key: [each.media[key] for each in chats if key in each.media] for key in MEDIA_KEYS}
    return Chat(
        torch.cat([each.input_ids for each in chats]),
        torch.cat(labels),
        {key: torch.cat(parts) for key, parts in media.items() if parts},
    )


def forking_chats(family, text=7):
    """Six chats. They fork after a system prompt, after an image and after a video, and one stands alone."""

    def part(visual, seed):
        return chat(2, visual, text, seed=seed) if family in MULTIMODAL else chat(9 + text, seed=seed)

    system, page, other_page = chat(text, seed=1), part(image(4, 6), 2), part(image(4, 6), 3)
    clip = part(video(2, 4, 4), 4)
    paths = [(system, page), (system, clip, page), (system, page), (other_page,), (system, clip, other_page)]
    return [
        continuing(*path, chat(5 + index, seed=index + 5)) for index, path in enumerate([*paths, paths[1]])
    ]


def long_chats(family, batch=0):
    """Three chats that cross the tile sizes of the GPU kernels without filling their last tiles."""
    if family in MULTIMODAL:
        shapes = [(5, image(10, 14), 89), (41,), (4, video(2, 4, 6), 3, image(6, 6), 123)]
    else:
        shapes = [(131,), (41,), (159,)]
    return [chat(*parts, seed=index) for index, parts in enumerate(shapes, batch * len(shapes))]


def unevenly_labelled_chats(family, counts):
    """One chat for each count of labels. A mean of means weighs them very differently from one mean."""
    lead = (2, image(4, 6)) if family in MULTIMODAL else (5,)
    return [chat(*lead, count + 2, seed=index).keeping_labels(count) for index, count in enumerate(counts)]
