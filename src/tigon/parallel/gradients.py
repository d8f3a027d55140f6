"""A rank's gradient buffers, and their all-reduce over the ranks that hold the same weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.distributed.tensor import DTensor

from tigon.ops.sinks import GradientBuffer, flat_zeros_like
from tigon.parallel import transfers
from tigon.parallel.placement import LocalParameter
from tigon.parallel.transfers import Transfer


@dataclass
class _Bucket:
    """Gradients that share one flat buffer, and are all-reduced together."""

    layer: int | None  # Once the backward pass has left this layer, the gradients are final.
    is_vision: bool
    is_sharded: bool  # If so, FSDP has reduce-scattered into the buffer, and only replicas remain.
    groups: tuple[ProcessGroup, ...]
    members: list[LocalParameter] = field(default_factory=list)
    flat: Tensor = field(init=False)


class GradientReducer:
    """Owns the gradient buffers of the `trained` parameters, and sums them over their replicas.

    A weight that is tied across a pipeline is also summed over `tied_group`. Buckets are reduced in one fixed
    order, last layer first, so the ranks agree on it however early each of them starts.
    """

    def __init__(
        self, trained: Sequence[LocalParameter], dtype: torch.dtype, tied_group: ProcessGroup | None
    ) -> None:
        buckets: dict[object, _Bucket] = {}
        for local in trained:
            is_sharded = local.values is not local.parameter
            groups = tuple(filter(None, (local.grad_reduce_group, tied_group if local.is_tied else None)))
            key = (local.location.layer, local.location.is_vision, is_sharded, groups)
            buckets.setdefault(key, _Bucket(*key)).members.append(local)
        self._buckets = sorted(
            buckets.values(), key=lambda b: 1 if b.layer is None or b.is_sharded else -b.layer
        )
        self.buffers: dict[str, GradientBuffer] = {}
        for bucket in self._buckets:
            bucket.flat, views = flat_zeros_like([local.values for local in bucket.members], dtype)
            for local, view in zip(bucket.members, views, strict=True):
                self.buffers[local.name] = GradientBuffer(view)
                if bucket.is_sharded:  # FSDP accumulates into a `.grad` that exists.
                    whole: Any = local.parameter
                    whole.grad = DTensor.from_local(
                        view, whole.device_mesh, whole.placements, shape=whole.shape, stride=whole.stride()
                    )
        self._started = 0  # The buckets whose all-reduce has been started in this step.
        self._overlaps_backward = False
        self._in_flight: list[Transfer] = []

    def watch(self, layers: Iterable[nn.Module]) -> None:
        """Hooks the text layers, to learn when the backward pass has left each."""
        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(partial(self._before_layer, index))

    def begin_step(self) -> None:
        """Call this before a step's first micro-batch."""
        self._started, self._overlaps_backward, self._in_flight = 0, False, []
        for bucket in self._buckets:
            if bucket.is_sharded:
                bucket.flat.zero_()

    def reduce_in_next_backward(self) -> None:
        """Call this before a step's last micro-batch, whose backward pass then hides the all-reduces."""
        self._overlaps_backward = True

    def finish_step(self, *, saw_media: bool) -> None:
        """Reduces the remaining buckets, and waits for all.

        As in a single process, the tower gets no gradient in a step that had no image on any rank.
        """
        self._overlaps_backward = False
        for bucket in self._buckets[self._started :]:
            if saw_media or not bucket.is_vision:
                self._start_all_reduce(bucket)
            else:
                for local in bucket.members:
                    self.buffers[local.name].written, local.values.grad = False, None
        while self._in_flight:
            self._in_flight.pop().wait()

    def _before_layer(self, index: int, layer: nn.Module, arguments: Sequence[Tensor]) -> None:
        is_capturing = arguments[0].is_cuda and torch.cuda.is_current_stream_capturing()
        if self._overlaps_backward and arguments[0].requires_grad and not is_capturing:
            arguments[0].register_hook(lambda _: self._after_layer_backward(index))

    def _after_layer_backward(self, layer: int) -> None:
        for bucket in self._buckets[self._started :]:
            if bucket.is_sharded or bucket.layer is None or bucket.layer < layer:
                return
            self._start_all_reduce(bucket)

    def _start_all_reduce(self, bucket: _Bucket) -> None:
        self._started += 1
        for local in bucket.members:
            buffer = self.buffers[local.name]
            buffer.absorb(local.values)
            if not (buffer.written or bucket.is_sharded):  # It still holds the last step's gradient.
                buffer.tensor.zero_()
            buffer.written = True
        if bucket.flat.numel():
            for group in bucket.groups[:-1]:
                transfers.all_reduce(group, bucket.flat).wait()
            self._in_flight += [transfers.all_reduce(group, bucket.flat) for group in bucket.groups[-1:]]
