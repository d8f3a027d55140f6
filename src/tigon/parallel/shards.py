"""Describes the part of a tensor that a rank holds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor, nn


def chunk_of(size: int, index: int, count: int) -> range:
    """Chunk `index` of `count`, as `torch.chunk` and FSDP split. The last ones may be short or empty."""
    step = -(-size // count)
    return range(size)[index * step : (index + 1) * step]


@dataclass(frozen=True)
class Region:
    """A region of a tensor: a range along each dimension of `frame`, its shape or a finer view of that."""

    frame: tuple[int, ...]
    ranges: tuple[range, ...]

    @staticmethod
    def whole(frame: Sequence[int]) -> "Region":
        return Region(tuple(frame), tuple(map(range, frame)))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.ranges))

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def split(self, dim: int, index: int, count: int) -> "Region":
        """Chunk `index` of `count` of this region, along `dim`."""
        part, ranges = chunk_of(len(self.ranges[dim]), index, count), list(self.ranges)
        ranges[dim] = ranges[dim][part.start : part.stop]
        return Region(self.frame, tuple(ranges))

    def of(self, whole: Tensor) -> Tensor:
        """The region's values in the whole tensor."""
        return whole.reshape(self.frame)[tuple(slice(part.start, part.stop) for part in self.ranges)]

    def intersection(self, other: "Region") -> "Region | None":
        """What two regions of one frame have in common, or None if that is nothing."""
        pairs = zip(self.ranges, other.ranges, strict=True)
        ranges = tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in pairs)
        return Region(self.frame, ranges) if all(ranges) else None

    def within(self, outer: "Region") -> "Region":
        """This region as a region of a tensor that holds only the values of `outer`."""
        pairs = zip(self.ranges, outer.ranges, strict=True)
        return Region(outer.shape, tuple(range(a.start - b.start, a.stop - b.start) for a, b in pairs))

    def blocks(self, max_elements: int) -> Iterator["Region"]:
        """Cuts the region into consecutive blocks of at most `max_elements`, in row-major order."""
        if self.numel <= max_elements:
            yield self
            return
        dim = next(dim for dim in range(len(self.frame)) if math.prod(self.shape[dim + 1 :]) <= max_elements)
        cut, step = self.ranges[dim], max_elements // math.prod(self.shape[dim + 1 :])
        for outer in product(*self.ranges[:dim]):
            leading = [range(index, index + 1) for index in outer]
            for start in range(0, len(cut), step):
                yield Region(self.frame, (*leading, cut[start : start + step], *self.ranges[dim + 1 :]))


@dataclass(frozen=True)
class Shard:
    """The part of a parameter that a rank holds."""

    name: str  # A tied parameter has the first of its names.
    shape: torch.Size  # The shape of the whole parameter.
    dtype: torch.dtype  # The dtype that the model computes with. The values may be an fp32 master.
    trains: bool
    box: Region
    values: Tensor | None  # None if the rank holds none of it.
    is_primary: bool = True  # Of the ranks with the same values, one saves them and counts their gradient.

    def transposed(self) -> "Shard":
        """Expert weights with each matrix transposed, as some checkpoints store them."""
        (experts, rows, columns), ranges = self.shape, self.box.ranges
        box = Region((experts, columns, rows), (ranges[0], ranges[2], ranges[1]))
        values = None if self.values is None else self.values.mT
        return replace(self, shape=torch.Size(box.frame), box=box, values=values)

    def expert(self, index: int, rows: range) -> "Shard":
        """Some rows of one expert's matrix, as other checkpoints store them. Ranks hold whole experts."""
        held, shape = self.box.ranges[0], torch.Size([len(rows), self.shape[2]])
        values = None
        if self.values is not None and index in held:
            values = self.values[index - held.start, rows.start : rows.stop]
        return replace(self, shape=shape, box=Region.whole(shape), values=values)


def whole_shards(model: nn.Module) -> dict[str, Shard]:
    """Every parameter as one whole shard, by name. The names of a tied parameter map to one object."""
    shards = {
        p: Shard(name, p.shape, p.dtype, p.requires_grad, Region.whole(p.shape), p.detach())
        for name, p in model.named_parameters()
    }
    return {name: shards[parameter] for name, parameter in model.named_parameters(remove_duplicate=False)}


def unmaterialized_like(parameter: Tensor, device: torch.device) -> Tensor:
    """A tensor of the parameter's shape and dtype that has one element of storage."""
    return torch.zeros((), dtype=parameter.dtype, device=device).expand(parameter.shape)


def is_unmaterialized(parameter: Tensor) -> bool:
    """Whether the tensor came from `unmaterialized_like`."""
    return not any(parameter.stride())
