"""The packed batch: samples concatenated without padding, with every index that a step needs.

It is built once, on the CPU.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from tigon.errors import TigonError
from tigon.ops import Boundaries, Selection, Targets, select_targets
from tigon.ops.bundle import Bundle
from tigon.ops.library import kernels
from tigon.ops.policy import Experience

IGNORED_LABEL = -100
NO_TOKEN = -1  # Its embedding is zeros.
_PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}  # by kind, in the tower's order


@dataclass(frozen=True)
class PixelScale:
    """How bytes become the tower's input: (byte - mean) / deviation, for red, green and blue."""

    means: tuple[float, ...]
    deviations: tuple[float, ...]


@dataclass(frozen=True)
class Sample:
    """One tokenised training sample, with its images and videos."""

    input_ids: Tensor  # int64 [tokens]
    labels: Tensor  # not shifted; -100 where there is no loss
    pixel_values: Tensor | None = None
    image_grid_thw: Tensor | None = None
    pixel_values_videos: Tensor | None = None
    video_grid_thw: Tensor | None = None
    weights: Tensor | None = None  # fp32 factors on the labels' losses, if any is not 1
    # With this, both kinds of pixel values are bytes, and a still image's patches may hold just one frame.
    pixel_scale: PixelScale | None = None
    # How many tokens at the end the model generated. They stand for no media, whatever their ids.
    generated: int = 0


@dataclass(frozen=True)
class Media:
    """The images and videos of a batch, as a processor gives them."""

    pixel_values: Tensor | None = None
    image_grid_thw: Tensor | None = None
    pixel_values_videos: Tensor | None = None
    video_grid_thw: Tensor | None = None


@dataclass(frozen=True)
class Patches(Bundle):
    """The vision tower's input."""

    pixels: Tensor
    positions: Tensor
    taps: Tensor  # the rows of the position table that each patch interpolates between
    weights: Tensor  # of that interpolation
    frames: Boundaries
    frame_lengths: tuple[int, ...]
    scale: PixelScale | None = None  # if the pixels are still bytes
    frame_keys: tuple[Hashable, ...] = ()  # Frames with equal keys are equal. There may be none.

    def select(self, frames: Sequence[int]) -> "Patches":
        """Returns the patches of the frames with these indices. Adjacent frames' pixels are not copied."""
        lengths = tuple(self.frame_lengths[frame] for frame in frames)
        are_adjacent = all(after == before + 1 for before, after in pairwise(frames))

        def selected(tensor: Tensor, dim: int = 0) -> Tensor:
            if are_adjacent:  # A view of pinned memory is pinned too.
                return tensor.narrow(dim, sum(self.frame_lengths[: frames[0]]), sum(lengths)).contiguous()
            parts = tensor.split(list(self.frame_lengths), dim)
            return torch.cat([parts[frame] for frame in frames], dim)

        return Patches(
            selected(self.pixels),
            selected(self.positions, 1),
            selected(self.taps),
            selected(self.weights),
            Boundaries.from_lengths(lengths).to(self.pixels.device),
            lengths,
            self.scale,
            tuple(self.frame_keys[frame] for frame in frames) if self.frame_keys else (),
        )


@dataclass(frozen=True)
class PackedBatch(Bundle):
    """A micro-batch with one row for each token. Padding rows may follow, to reach a fixed size.

    Where samples share a prefix, they share its rows. `boundaries` and `sample_lengths` then still
    describe the whole samples, which attention's keys and the delta rule span.
    """

    token_ids: Tensor  # int32; NO_TOKEN at media tokens and padding rows
    positions: Tensor  # int32 [1 or 3, tokens]
    boundaries: Boundaries  # Padding rows form a last sample of their own.
    sample_lengths: tuple[int, ...]
    valid_rows: Tensor | None  # `tokens`, on the device, if there may be padding rows
    targets: Targets | None
    patches: Patches | None
    features: Selection | None  # the tower's output row for each token
    label_weights: Tensor | None = None  # one for each row, shifted as the labels are
    labels_per_sample: tuple[int, ...] = ()
    routes: Tensor | None = None  # int16 [rows, layers, top_k]: the routing to replay
    experience: Experience | None = None  # of the whole micro-batch, even on a rank with a part of its rows
    # These two are empty unless samples share rows.
    shared_lengths: tuple[int, ...] = ()  # how many of each sample's tokens have an earlier sample's rows
    copies: Tensor | None = None  # fp32: how many tokens each row stands for

    @property
    def tokens(self) -> int:
        return sum(self.sample_lengths)

    @property
    def rows(self) -> int:
        """The rows that hold real tokens."""
        return self.tokens - sum(self.shared_lengths)

    @property
    def labelled(self) -> int:
        return 0 if self.targets is None else len(self.targets)

    @property
    def frame_lengths(self) -> tuple[int, ...]:
        return () if self.patches is None else self.patches.frame_lengths


def pack_samples(
    samples: Sequence[Sample], config: PreTrainedConfig, capacity: int | None = None, *, pins: bool = False
) -> PackedBatch:
    """Packs samples into one batch. With a `capacity`, inert padding rows bring it to that many rows.

    With `pins`, the batch is in pinned memory, and its pixels are copied only once on their way there.
    """
    batch = pack_without_patches(samples, config, capacity)
    pixels = [sample.pixel_values for sample in samples] + [sample.pixel_values_videos for sample in samples]
    return with_patches(batch, samples, pixels, _join(list(_grids_by_kind(samples).values())), config, pins)


def pack_without_patches(
    samples: Sequence[Sample], config: PreTrainedConfig, capacity: int | None = None
) -> PackedBatch:
    """Packs everything but the tower's input, and so copies no pixels."""
    if not samples:
        raise TigonError("A micro-batch needs at least one sample.")
    for sample in samples:
        if sample.input_ids.dim() != 1 or sample.labels.shape != sample.input_ids.shape:
            raise TigonError(
                f"A sample has input_ids of shape {list(sample.input_ids.shape)} and labels of "
                f"{list(sample.labels.shape)}. Both must be one row of the same length."
            )
        # Each is checked alone, because two samples with each other's images would pass the batch's checks.
        _check_media_count(sample, config)
    lengths = [len(sample.input_ids) for sample in samples]
    labels = kernels.shift_labels(torch.cat([sample.labels for sample in samples]), lengths)
    tokens = torch.cat(list(map(_given_ids, samples)))
    batch = _place_tokens(tokens, lengths, labels, _grids_by_kind(samples), config, capacity)
    for sample, end in zip(samples, accumulate(lengths), strict=True):
        if sample.generated:
            batch.token_ids[end - sample.generated : end] = sample.input_ids[-sample.generated :]
    counts = tuple(int((part != IGNORED_LABEL).sum()) for part in labels.split(lengths))
    return replace(
        batch, label_weights=_shifted_weights(samples, len(batch.token_ids)), labels_per_sample=counts
    )


def with_patches(
    batch: PackedBatch,
    samples: Sequence[Sample],
    pixels: Sequence[Tensor | None],
    grids: Tensor | None,
    config: PreTrainedConfig,
    pins: bool = False,
) -> PackedBatch:
    """Adds the tower's input to a batch of these samples. `pixels` is in the order of its features."""
    scale = _common_scale(samples)
    if grids is not None and (joined := _join_pixels(pixels, config, pins)) is not None:
        batch = replace(batch, patches=place_patches(joined, grids, config.vision_config, scale))
    return batch.pin_memory() if pins else batch


def _grids_by_kind(samples: Sequence[Sample]) -> dict[str, Tensor]:
    found: dict[str, list[Tensor]] = {}
    for kind, name in _PIXELS.items():
        for sample in samples:
            if (pixels := getattr(sample, name)) is not None and pixels.numel():
                found.setdefault(kind, []).append(getattr(sample, f"{kind}_grid_thw").cpu().long())
    return {kind: torch.cat(grids) for kind, grids in found.items()}


def _given_ids(sample: Sample) -> Tensor:
    """The sample's ids, with zeros in place of the generated ones."""
    ids = sample.input_ids
    return (
        torch.nn.functional.pad(ids[: -sample.generated], (0, sample.generated)) if sample.generated else ids
    )


def _common_scale(samples: Sequence[Sample]) -> PixelScale | None:
    scales = {
        sample.pixel_scale
        for sample in samples
        if sample.pixel_values is not None or sample.pixel_values_videos is not None
    }
    if len(scales) > 1:
        raise TigonError("The samples of a batch differ in pixel_scale. Prepare them all in the same way.")
    return next(iter(scales), None)


def _shifted_weights(samples: Sequence[Sample], rows: int) -> Tensor | None:
    if all(sample.weights is None for sample in samples):
        return None
    weights = torch.cat([torch.ones(len(s.labels)) if s.weights is None else s.weights for s in samples])
    return torch.nn.functional.pad(weights[1:], (0, rows - len(weights) + 1))


def pack_tokens(
    tokens: Tensor,
    lengths: list[int],
    shifted_labels: Tensor | None,
    media: Media,
    config: PreTrainedConfig,
    capacity: int | None = None,
    scale: PixelScale | None = None,
) -> PackedBatch:
    """Builds a batch from concatenated tokens, their samples' lengths, and already shifted labels."""
    grids = _checked_grids(media, config, scale)
    batch = _place_tokens(tokens, lengths, shifted_labels, grids, config, capacity)
    if (pixels := _join_pixels([media.pixel_values, media.pixel_values_videos], config)) is None:
        return batch
    patches = place_patches(pixels, torch.cat(list(grids.values())), config.vision_config, scale)
    return replace(batch, patches=patches)


def _place_tokens(
    tokens: Tensor,
    lengths: list[int],
    shifted_labels: Tensor | None,
    grids: dict[str, Tensor],
    config: PreTrainedConfig,
    capacity: int | None,
) -> PackedBatch:
    vocabulary = config.get_text_config().vocab_size
    if len(outside := tokens[(tokens < 0) | (tokens >= vocabulary)]):
        raise TigonError(
            f"Token {int(outside[0])} is outside the vocabulary of {vocabulary}. "
            "Use the model's own tokenizer, or resize its embeddings."
        )
    real = len(tokens)
    padding = 0 if capacity is None else capacity - real
    if padding < 0:
        raise TigonError(f"The samples hold {real} tokens, more than the batch's capacity of {capacity}.")
    all_lengths = [*lengths, padding] if padding else lengths
    tokens = torch.nn.functional.pad(tokens, (0, padding), value=NO_TOKEN)
    targets = None
    if shifted_labels is not None:
        targets = select_targets(
            torch.nn.functional.pad(shifted_labels, (0, padding), value=IGNORED_LABEL), vocabulary
        )

    features = None
    if grids:
        positions, index, inverse = kernels.place_media(
            tokens,
            all_lengths,
            grids.get("image"),
            grids.get("video"),
            config.image_token_id,
            config.video_token_id,
            config.vision_config.spatial_merge_size,
        )
        features = Selection(index, inverse)
        tokens = tokens.masked_fill(index >= 0, NO_TOKEN)
    else:
        positions = kernels.place_media(tokens, all_lengths, None, None, NO_TOKEN, NO_TOKEN, 1)[0]
    return PackedBatch(
        token_ids=tokens.int(),
        positions=positions if hasattr(config, "vision_config") else positions[:1],
        boundaries=Boundaries.from_lengths(all_lengths),
        sample_lengths=tuple(lengths),
        valid_rows=None if capacity is None else torch.tensor([real], dtype=torch.int32, device="cpu"),
        targets=targets,
        patches=None,
        features=features,
    )


def place_patches(
    pixels: Tensor, grids: Tensor, vision: PreTrainedConfig, scale: PixelScale | None = None
) -> Patches:
    """Computes the positions and frame boundaries of the patches that these grids describe."""
    side = int(vision.num_position_embeddings**0.5)
    _check_pixels("pixel_values", pixels, grids, vision, scale)
    positions, taps, weights, lengths = kernels.place_patches(
        grids.cpu().long(), vision.spatial_merge_size, side
    )
    frame_lengths = tuple(lengths.tolist())
    return Patches(
        pixels, positions, taps, weights, Boundaries.from_lengths(frame_lengths), frame_lengths, scale
    )


def _join(tensors: Sequence[Tensor | None]) -> Tensor | None:
    present = [tensor for tensor in tensors if tensor is not None]
    return torch.cat(present) if len(present) > 1 else next(iter(present), None)


def _join_pixels(
    tensors: Sequence[Tensor | None], config: PreTrainedConfig, pins: bool = False
) -> Tensor | None:
    """Concatenates patches. If some hold several frames, those of still images repeat their single frame."""
    present = [tensor for tensor in tensors if tensor is not None and tensor.numel()]
    if pins and len({(tensor.shape[1:], tensor.dtype) for tensor in present}) == 1:
        shape = sum(map(len, present)), *present[0].shape[1:]
        return torch.cat(
            present, out=torch.empty(shape, dtype=present[0].dtype, device="cpu", pin_memory=True)
        )
    if len({tensor.shape[-1] for tensor in present}) < 2:
        return _join(present)
    vision = config.vision_config
    planes = [tensor.view(len(tensor), vision.in_channels, -1, vision.patch_size**2) for tensor in present]
    return torch.cat([part.expand(-1, -1, vision.temporal_patch_size, -1) for part in planes]).flatten(1)


def _checked_grids(media: Media, config: PreTrainedConfig, scale: PixelScale | None) -> dict[str, Tensor]:
    found = {}
    for kind, name in _PIXELS.items():
        pixels, grids = getattr(media, name), getattr(media, f"{kind}_grid_thw")
        if pixels is None or not pixels.numel():
            continue
        if not hasattr(config, "vision_config"):
            raise TigonError(f"{name} was given, but a {config.model_type} model reads only text.")
        if grids is None:
            raise TigonError(
                f"{name} was given without {kind}_grid_thw. Pass both, as the processor returns them."
            )
        found[kind] = grids.cpu().long()
        _check_pixels(name, pixels, found[kind], config.vision_config, scale)
    return found


def _check_media_count(sample: Sample, config: PreTrainedConfig) -> None:
    media = Media(**{name: getattr(sample, name) for name in vars(Media())})
    for kind, grids in _checked_grids(media, config, sample.pixel_scale).items():
        needed = int(grids.prod(1).sum()) // config.vision_config.spatial_merge_size**2
        if (found := int((_given_ids(sample) == getattr(config, f"{kind}_token_id")).sum())) != needed:
            raise TigonError(
                f"A sample has {found} {kind} tokens, but its {kind}_grid_thw needs {needed}. "
                "Make both with the model's own processor."
            )


def _check_pixels(
    name: str, pixels: Tensor, grids: Tensor, vision: PreTrainedConfig, scale: PixelScale | None
) -> None:
    if grids.dim() != 2 or grids.shape[1] != 3:
        raise TigonError(f"The grids of {name} have shape {list(grids.shape)}, but must be [count, 3].")
    if scale is not None and pixels.dtype != torch.uint8:
        raise TigonError(f"{name} is {pixels.dtype}, but with a pixel_scale it must be torch.uint8.")
    patches, frame = int(grids.prod(1).sum()), vision.in_channels * vision.patch_size**2
    expected = [patches, vision.temporal_patch_size * frame]
    is_still = scale is not None and name == "pixel_values" and pixels.shape == (patches, frame)
    if list(pixels.shape) != expected and not is_still:
        raise TigonError(
            f"{name} has shape {list(pixels.shape)}, but its grids and this model need {expected}. "
            "Use the model's own processor."
        )
