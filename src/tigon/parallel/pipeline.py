"""Pipeline parallelism: runs a rank's stages under torch's 1F1B schedule, interleaved if it has several."""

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

# Runs one stage's forward pass. It takes the stage's index, the micro-batch's index, and the previous stage's
# tensors with padded rows. It returns the tensors for the next stage, and this stage's own part of the loss.
StageForward = Callable[[int, int, Sequence[Tensor]], tuple[Sequence[Tensor], Tensor]]


class Pipeline:
    """This rank's `stages` of a pipeline, in which `inputs[s]` tensors of [rows, width] enter stage s.

    Messages between stages have one shape, so their rows are padded to a capacity. torch holds two buffers
    for each micro-batch of each stage, so a long step runs as several rounds of the schedule.
    """

    def __init__(
        self, mesh: Mesh, stages: Sequence[int], inputs: Sequence[int], width: int, dtype: torch.dtype
    ) -> None:
        self._mesh, self._stages, self._inputs = mesh, stages, inputs
        self._width, self._dtype = width, dtype
        self._capacity: int = kernels.pipeline_padded_rows(1)
        self._built: tuple[object, Any] = (None, None)  # The schedule, and what it was built for.
        self._run_stage: StageForward | None = None
        self._next_index: dict[int, Iterator[int]] = {}

    @property
    def in_flight(self) -> int:
        """The most micro-batches whose activations the first rank holds, averaged over its layers."""
        return int(kernels.pipeline_in_flight(self._mesh.layout.pipeline, len(self._stages)))

    def buffer_bytes(self, count: int, rows: int) -> int:
        """An upper bound on the message buffers for `count` micro-batches. It is the same on every rank."""
        return self._round_size(count, rows) * self._bytes_per_micro_batch(rows)

    def run(self, run_stage: StageForward, count: int, rows: int) -> None:
        """Runs `count` micro-batches. All rounds have one size, so `run_stage` may be asked for more."""
        size, self._capacity = self._round_size(count, rows), self._capacity_for(rows)
        key = (size, self._capacity, torch.is_grad_enabled())
        if self._built[0] != key:
            self._built = (None, None)  # Free the old buffers before allocating new ones.
            self._built = (key, self._build_schedule(size))
        self._run_stage, self._next_index = (
            run_stage,
            {stage: iter(range(count + size)) for stage in self._stages},
        )
        # torch splits these into its micro-batches. The real ones reach the stages by their index.
        placeholders = torch.zeros(size, device=self._mesh.device)
        try:
            for _ in range(0, count, size):
                self._built[1].step(
                    *([placeholders] if 0 in self._stages else []), target=placeholders, return_outputs=False
                )
        except RuntimeError as error:
            raise error.__cause__ or error from None  # torch wraps whatever a stage raises.
        finally:
            self._run_stage = None

    def _capacity_for(self, rows: int) -> int:
        """The capacity never shrinks, so that the schedule is seldom built again."""
        return max(self._capacity, int(kernels.pipeline_padded_rows(rows)))

    def _bytes_per_micro_batch(self, rows: int) -> int:
        ranks = self._mesh.layout.pipeline
        per_stage = [
            incoming + outgoing
            for incoming, outgoing in zip(self._inputs, [*self._inputs[1:], 0], strict=True)
        ]
        tensors = max(sum(per_stage[rank::ranks]) for rank in range(ranks))
        return max(1, tensors) * self._capacity_for(rows) * self._width * self._dtype.itemsize

    def _round_size(self, count: int, rows: int) -> int:
        ranks, stages = self._mesh.layout.pipeline, len(self._stages)
        return int(kernels.pipeline_round_size(count, ranks, stages, self._bytes_per_micro_batch(rows)))

    def _build_schedule(self, size: int) -> Any:
        def message(stage: int) -> Tensor:
            if stage in (0, len(self._inputs)):
                return torch.empty(1, device="meta")
            shape = (self._inputs[stage], self._capacity, self._width)
            # Newer releases of torch send a gradient back only if this example asks for one.
            return torch.empty(shape, dtype=self._dtype, device="meta", requires_grad=True)

        stages: list[Any] = [
            PipelineStage(
                _Stage(partial(self._forward, stage)),
                stage,
                len(self._inputs),
                self._mesh.device,
                input_args=message(stage),
                output_args=message(stage + 1),
                group=self._mesh.pipeline,
            )
            for stage in self._stages
        ]
        loss = (lambda share, _: share.sum()) if torch.is_grad_enabled() else None
        if len(stages) == 1:
            return Schedule1F1B(stages[0], size, loss, scale_grads=False)
        return ScheduleInterleaved1F1B(stages, size, loss, scale_grads=False)

    def _forward(self, stage: int, message: Tensor) -> Tensor:
        assert self._run_stage
        outgoing, loss = self._run_stage(
            stage, next(self._next_index[stage]), message.unbind() if stage else ()
        )
        if not outgoing:
            return loss.view(1)
        result = pad(torch.stack(list(outgoing)), (0, 0, 0, self._capacity - len(outgoing[0])))
        return _WithLoss.call(result, loss) if loss.requires_grad else result


class _Stage(nn.Module):
    def __init__(self, forward: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = forward


class _WithLoss(Function):
    """Passes a message on. Its backward pass also starts from the stage's own loss, the balance loss."""

    @staticmethod
    def forward(ctx: Any, message: Tensor, loss: Tensor) -> Any:
        return message.view_as(message)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return grad, grad.new_ones((), dtype=torch.float32)
