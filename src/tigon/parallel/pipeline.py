"""Pipeline parallelism: runs a rank's stages, and passes activations and their gradients between ranks."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from tigon.ops.library import kernels
from tigon.parallel import transfers
from tigon.parallel.mesh import Mesh
from tigon.parallel.pipeline_schedule import Action, Pass, schedule
from tigon.parallel.transfers import Transfer

# Runs one stage's forward pass. It takes the stage's index, the micro-batch's index, and the previous stage's
# tensors. It returns the tensors for the next stage, and this stage's own part of the loss.
StageForward = Callable[[int, int, Sequence[Tensor]], tuple[Sequence[Tensor], Tensor]]

# A send's buffer is freed once so many later sends have started. By then, waiting for it costs nothing.
SENDS_IN_FLIGHT = 3


class _InFlight(NamedTuple):
    """What a forward pass leaves for its backward pass."""

    incoming: Tensor | None
    outgoing: GradientEdge | None  # The message itself is freed once it has been sent.
    loss: Tensor


class Pipeline:
    """This rank's stages of a pipeline, in which `inputs[s]` tensors of [rows, width] enter stage s."""

    def __init__(self, mesh: Mesh, inputs: Sequence[int], width: int, dtype: torch.dtype) -> None:
        assert mesh.pipeline
        self._mesh, self._group, self._inputs = mesh, mesh.pipeline, inputs
        self._ranks, self._stages_per_rank = mesh.layout.pipeline, mesh.layout.virtual
        self._width, self._dtype = width, dtype

    @property
    def in_flight(self) -> int:
        """The most micro-batches whose activations the first rank holds, averaged over its layers."""
        return int(kernels.pipeline_in_flight(self._ranks, self._stages_per_rank))

    def buffer_bytes(self, rows: int) -> int:
        """An upper bound on the message buffers for micro-batches of so many rows."""
        messages: int = kernels.pipeline_messages(self._ranks, self._stages_per_rank)
        return messages * max(self._inputs) * rows * self._width * self._dtype.itemsize

    def run(self, run_stage: StageForward, rows: Sequence[int]) -> None:
        """Runs micro-batches of which this rank has so many `rows`, backward too if gradients are enabled."""
        receives: dict[Pass, Transfer] = {}
        sends: deque[Transfer] = deque()
        results: dict[Pass, Tensor | None] = {}
        in_flight: dict[Pass, _InFlight] = {}
        sizes = self._ranks, self._stages_per_rank, len(rows)
        for action, each in schedule(self._group.rank(), *sizes, torch.is_grad_enabled()):
            if action is Action.RECEIVE:
                shape = self._inputs[each.stage + each.is_backward], rows[each.micro_batch], self._width
                buffer = torch.empty(shape, dtype=self._dtype, device=self._mesh.device)
                receives[each] = transfers.receive(self._group, each.source.stage % self._ranks, buffer)
                del buffer
            elif action is Action.SEND:
                sends.append(self._send(results.pop(each), each, rows[each.micro_batch]))
                if len(sends) > SENDS_IN_FLIGHT:
                    sends.popleft().wait()
            else:
                message = receives.pop(each).wait() if each in receives else None
                if each.is_backward:
                    results[each] = _backward(in_flight.pop(each._replace(is_backward=False)), message)
                else:
                    results[each], kept = _forward(run_stage, each, message)
                    in_flight |= {each: kept} if torch.is_grad_enabled() else {}
                    del kept
                del message
        for transfer in sends:
            transfer.wait()

    def _send(self, message: Tensor | None, sender: Pass, rows: int) -> Transfer:
        # NCCL would hang on a message of another size than its receiver expects.
        shape = self._inputs[sender.stage + (not sender.is_backward)], rows, self._width
        assert message is not None and (message.shape, message.dtype) == (shape, self._dtype)
        return transfers.send(self._group, sender.destination.stage % self._ranks, message)


def _forward(run_stage: StageForward, each: Pass, incoming: Tensor | None) -> tuple[Tensor | None, _InFlight]:
    """Returns the message for the next stage, if there is one."""
    tensors = () if incoming is None else incoming.requires_grad_(torch.is_grad_enabled()).unbind()
    outgoing, loss = run_stage(each.stage, each.micro_batch, tensors)
    if not outgoing:
        return None, _InFlight(incoming, None, loss)
    message = torch.stack(list(outgoing))
    return message.detach(), _InFlight(
        incoming, get_gradient_edge(message) if message.requires_grad else None, loss
    )


def _backward(forward: _InFlight, grad_outgoing: Tensor | None) -> Tensor | None:
    """Returns the gradient of the stage's incoming message. Any stage may have a loss: the balance loss."""
    roots: list[tuple[Any, Any]] = [(forward.outgoing, grad_outgoing)] if forward.outgoing else []
    if forward.loss.requires_grad:
        roots.append((get_gradient_edge(forward.loss), torch.ones_like(forward.loss)))
    if roots:
        torch.autograd.backward([edge for edge, _ in roots], [grad for _, grad in roots])
    return None if forward.incoming is None else forward.incoming.grad
