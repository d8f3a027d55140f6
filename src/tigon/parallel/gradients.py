"""A rank's gradients, and their sums over the ranks that hold the same weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from tigon.ops.sinks import GradientBuffer, side_by_side
from tigon.parallel.placement import Held


@dataclass
class _Bucket:
    """Gradients that lie side by side, and travel as one."""

    layer: int | None  # Once the backward pass has left it, the gradients are final.
    is_visual: bool
    is_sharded: bool
    groups: tuple[ProcessGroup, ...]
    members: list[Held] = field(default_factory=list)
    flat: Tensor = field(init=False)


class Reducer:
    """Buckets go in one fixed order, so ranks agree on it however early each of them sends."""

    def __init__(self, trained: Sequence[Held], dtype: torch.dtype, ends: ProcessGroup | None) -> None:
        buckets: dict[object, _Bucket] = {}
        for held in trained:
            is_sharded = held.values is not held.parameter
            groups = tuple(filter(None, (held.twins, ends if held.is_tied else None)))
            key = (held.layer, ".visual." in held.name, is_sharded, groups)
            buckets.setdefault(key, _Bucket(*key)).members.append(held)
        self._buckets = sorted(
            buckets.values(), key=lambda b: 1 if b.layer is None or b.is_sharded else -b.layer
        )
        self.buffers: dict[str, GradientBuffer] = {}
        for bucket in self._buckets:
            bucket.flat, places = side_by_side([held.values for held in bucket.members], dtype)
            for held, place in zip(bucket.members, places, strict=True):
                self.buffers[held.name] = GradientBuffer(place)
                if bucket.is_sharded:  # FSDP adds to a gradient that is there.
                    whole: Any = held.parameter
                    whole.grad = DTensor.from_local(
                        place, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride()
                    )
        self._sent = 0
        self._overlaps = False
        self._works: list[Any] = []

    def watch(self, layers: Iterable[nn.Module]) -> None:
        """Hooks the text layers, to learn when the backward pass has left each."""
        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(partial(self._before_layer, index))

    def reduce_in_next_backward(self) -> None:
        """Call this before a step's last micro-batch, whose backward pass then hides the all-reduces."""
        self._overlaps = True

    def begin(self) -> None:
        self._sent = 0
        for bucket in self._buckets:
            if bucket.is_sharded:
                bucket.flat.zero_()

    def _before_layer(self, index: int, layer: nn.Module, arguments: Sequence[Tensor]) -> None:
        captures = arguments[0].is_cuda and torch.cuda.is_current_stream_capturing()
        if self._overlaps and arguments[0].requires_grad and not captures:
            arguments[0].register_hook(lambda _: self._after_layer_backward(index))

    def _after_layer_backward(self, layer: int) -> None:
        for bucket in self._buckets[self._sent :]:
            if bucket.is_sharded or bucket.layer is None or bucket.layer < layer:
                return
            self._send(bucket)

    def finish(self, *, saw_media: bool) -> None:
        """As on one device, the tower is left alone in a step that had no image on any rank."""
        self._overlaps = False
        for bucket in self._buckets[self._sent :]:
            if saw_media or not bucket.is_visual:
                self._send(bucket)
            else:
                for held in bucket.members:
                    self.buffers[held.name].written, held.values.grad = False, None
        while self._works:
            self._works.pop().wait()

    def _send(self, bucket: _Bucket) -> None:
        self._sent += 1
        for held in bucket.members:
            buffer = self.buffers[held.name]
            buffer.absorb(held.values)
            if not (buffer.written or bucket.is_sharded):
                buffer.tensor.zero_()
            buffer.written = True
        if bucket.flat.numel():
            for group in bucket.groups[:-1]:
                dist.all_reduce(bucket.flat, group=group)
            self._works += [dist.all_reduce(bucket.flat, group=g, async_op=True) for g in bucket.groups[-1:]]
