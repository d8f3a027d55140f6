"""Runs a rank's stages under torch's 1F1B schedule, interleaved if it has several."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleInterleaved1F1B
from torch.nn.functional import pad

from tigon.ops.function import Function, Gradients
from tigon.ops.library import kernels
from tigon.parallel.mesh import Mesh

# From a stage's number, a micro-batch's, and what came from the stage before, padded to the capacity:
# what goes to the next stage, and the stage's own part of the loss.
Work = Callable[[int, int, Sequence[Tensor]], tuple[Sequence[Tensor], Tensor]]


class Pipeline:
    """`streams[s]` is the number of [rows, width] tensors that enter stage s."""

    def __init__(
        self, mesh: Mesh, stages: Sequence[int], streams: Sequence[int], width: int, dtype: torch.dtype
    ) -> None:
        self._mesh, self._numbers, self._streams, self._width, self._dtype = (
            mesh,
            stages,
            streams,
            width,
            dtype,
        )
        self._capacity: int = kernels.pipeline_padded_rows(1)
        self._built: tuple[object, Any] = (None, None)
        self._work: Work | None = None
        self._turns: dict[int, Iterator[int]] = {}

    @property
    def in_flight(self) -> int:
        """Micro-batches whose activations the first rank holds at most, counted over all its layers."""
        return int(kernels.pipeline_in_flight(self._mesh.layout.pipeline, len(self._numbers)))

    def buffer_bytes(self, count: int, rows: int) -> int:
        """At most, for a step of `count` micro-batches. It is the same on every rank."""
        return self._round_size(count, rows) * self._bytes_each(rows)

    def run(self, work: Work, count: int, rows: int) -> None:
        """Rounds are of one size, so `work` may be asked for micro-batches past `count`."""
        size, self._capacity = self._round_size(count, rows), self._capacity_for(rows)
        key = (size, self._capacity, torch.is_grad_enabled())
        if self._built[0] != key:
            self._built = (None, None)  # The old buffers go first.
            self._built = (key, self._schedule(size))
        self._work, self._turns = work, {number: iter(range(count + size)) for number in self._numbers}
        tickets = torch.zeros(size, device=self._mesh.device)
        try:
            for _ in range(0, count, size):
                self._built[1].step(
                    *([tickets] if 0 in self._numbers else []), target=tickets, return_outputs=False
                )
        except RuntimeError as error:
            raise error.__cause__ or error from None  # torch wraps whatever a stage raises.
        finally:
            self._work = None

    def _capacity_for(self, rows: int) -> int:
        """It never shrinks, so that the schedule is seldom built again."""
        return max(self._capacity, int(kernels.pipeline_padded_rows(rows)))

    def _bytes_each(self, rows: int) -> int:
        ranks = self._mesh.layout.pipeline
        ends = [ours + theirs for ours, theirs in zip(self._streams, [*self._streams[1:], 0], strict=True)]
        streams = max(sum(ends[rank::ranks]) for rank in range(ranks))
        return max(1, streams) * self._capacity_for(rows) * self._width * self._dtype.itemsize

    def _round_size(self, count: int, rows: int) -> int:
        ranks, stages = self._mesh.layout.pipeline, len(self._numbers)
        return int(kernels.pipeline_round_size(count, ranks, stages, self._bytes_each(rows)))

    def _schedule(self, size: int) -> Any:
        def message(number: int) -> Tensor:
            if number in (0, len(self._streams)):
                return torch.empty(1, device="meta")
            shape = (self._streams[number], self._capacity, self._width)
            # Newer releases of torch send a gradient back only if this example asks for one.
            return torch.empty(shape, dtype=self._dtype, device="meta", requires_grad=True)

        stages: list[Any] = [
            PipelineStage(
                _Stage(partial(self._forward, number)),
                number,
                len(self._streams),
                self._mesh.device,
                input_args=message(number),
                output_args=message(number + 1),
                group=self._mesh.pipeline,
            )
            for number in self._numbers
        ]
        loss = (lambda share, _: share.sum()) if torch.is_grad_enabled() else None
        if len(stages) == 1:
            return Schedule1F1B(stages[0], size, loss, scale_grads=False)
        return ScheduleInterleaved1F1B(stages, size, loss, scale_grads=False)

    def _forward(self, number: int, message: Tensor) -> Tensor:
        assert self._work
        outgoing, loss = self._work(number, next(self._turns[number]), message.unbind() if number else ())
        if not outgoing:
            return loss.view(1)
        result = pad(torch.stack(list(outgoing)), (0, 0, 0, self._capacity - len(outgoing[0])))
        return _WithLoss.call(result, loss) if loss.requires_grad else result


class _Stage(nn.Module):
    def __init__(self, forward: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = forward


class _WithLoss(Function):
    """The backward pass that comes for the message also starts from a loss of this stage's own."""

    @staticmethod
    def forward(ctx: Any, message: Tensor, loss: Tensor) -> Any:
        return message.view_as(message)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return grad, grad.new_ones((), dtype=torch.float32)
