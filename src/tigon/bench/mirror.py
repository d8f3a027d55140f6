"""Simulates a job of which only rank 0 exists. The other ranks send it what it sends them.

torch's fake process group provides the ranks and groups, but leaves most receive buffers as they were. Stale
memory there would route tokens nowhere, and make the GEMMs that follow draw less power.
"""

import importlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import HashStore
from torch.nn.functional import pad

from tigon.runtime.host_group import HostGroup
from tigon.runtime.streams import SideStream

T = TypeVar("T")
# Newer releases of torch have both, and their FSDP calls the second.
_RENAMED = {"all_gather_into_tensor": "all_gather_single", "reduce_scatter_tensor": "reduce_scatter_single"}


class MirroredGroup(HostGroup):
    """A host group whose collectives fill their outputs locally, and count the bytes that they would send."""

    def __init__(self, size: int, node: int, device: torch.device) -> None:
        self.size, self.node = size, node
        self.sent: Counter[str] = Counter()  # This counts bytes, by collective.
        self._stream, self._device = SideStream(device), device
        self._renumbered: Tensor | None = None

    def spread_experts(self, experts: int, ranks: int, load: int = 1) -> None:
        """Makes the all-gathered tokens give rank 0's experts `load` times the mean of `ranks`.

        Rank r's tokens choose on rank 0 what rank 0's tokens choose on rank r and the `load` - 1 after it.
        """
        held, chosen = experts // ranks, torch.arange(experts)
        holder = (chosen // held - torch.arange(ranks)[:, None]) % ranks
        renumbered = torch.where(holder < load, 0, holder) * held + chosen % held
        # The last column is for the index -1, which stands for no expert.
        self._renumbered = pad(renumbered, (0, 1), value=-1).to(self._device, torch.int32)

    def gather(self, value: T) -> list[T]:
        return [value] * self.size

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        received: Sequence[int] | None = None,
        sent: Sequence[int] | None = None,
        group: Any = None,
        async_op: bool = False,
    ) -> Any:
        rows = input.shape[0]
        kept = sent[0] if sent else rows // group.size()
        self.sent["all-to-all"] += input.nbytes * (rows - kept) // max(1, rows)
        if output.shape[0] == rows:
            return self._fill(lambda: output.copy_(input), async_op)
        return self._fill(output.normal_, async_op)

    def all_gather_into_tensor(
        self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False
    ) -> Any:
        self.sent["all-gather"] += output_tensor.nbytes - input_tensor.nbytes
        places = output_tensor.view(group.size(), -1)
        places = places[1:] if output_tensor.data_ptr() == input_tensor.data_ptr() else places

        def fill() -> None:
            if input_tensor.shape[1:] == (group.size(), 2):  # These are an all-to-all's token counts.
                output_tensor.zero_()
                output_tensor[0] = output_tensor[:, 0] = input_tensor[0]
                return
            _broadcast(input_tensor.flatten(), places)
            if input_tensor.dtype == torch.int32 and self._renumbered is not None:  # This is their routing.
                output_tensor[:, 0] = self._renumbered[:, input_tensor[0, 0]]

        return self._fill(fill, async_op)

    def reduce_scatter_tensor(
        self, output: Tensor, input: Tensor, group: Any, async_op: bool = False, **_: Any
    ) -> Any:
        self.sent["reduce-scatter"] += input.nbytes - output.nbytes
        return self._fill(lambda: torch.sum(input.view(group.size(), *output.shape), 0, out=output), async_op)

    def all_reduce(self, tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
        size = group.size() if group else self.size
        self.sent["all-reduce"] += 2 * tensor.nbytes * (size - 1) // size
        return self._fill(lambda: tensor.mul_(size), async_op)

    def isend(self, tensor: Tensor, **_: Any) -> Any:
        self.sent["point-to-point"] += tensor.nbytes
        return self._fill(lambda: tensor, async_op=True)

    def irecv(self, tensor: Tensor, **_: Any) -> Any:
        return self._fill(tensor.normal_ if tensor.is_floating_point() else tensor.zero_, async_op=True)

    def _fill(self, fill: Callable[[], object], async_op: bool) -> "_Work | None":
        """Runs `fill`. As with NCCL, an asynchronous collective runs on a stream of its own."""
        if not async_op:
            fill()
            return None
        self._stream.wait_for_current()
        with self._stream:
            fill()
        return _Work(self._stream, fill)


class _Work:
    """The handle of an asynchronous collective. `holder` keeps its buffers alive until it is waited for."""

    def __init__(self, stream: SideStream, holder: object) -> None:
        self._stream, self._done, self._holder = stream, stream.record_event(), holder

    def wait(self) -> None:
        self._stream.make_current_wait(self._done)
        self._holder = None


def _broadcast(values: Tensor, places: Tensor) -> None:
    """torch broadcasts an element at a time, so only wide elements move at the memory's speed."""
    if not any(count % 16 for count in (values.nbytes, values.data_ptr(), places.data_ptr())):
        values, places = values.view(torch.complex128), places.view(torch.complex128)
    places.copy_(values)


@contextmanager
def replacing(collectives: Mapping[str, Any]) -> Iterator[None]:
    """Patches functions of torch.distributed, under each name that they have."""
    renamed = {
        new: collectives[old] for old, new in _RENAMED.items() if old in collectives and hasattr(dist, new)
    }
    with mock.patch.multiple(dist, **collectives, **renamed):
        yield


@contextmanager
def mirrored(size: int, node: int, device: torch.device) -> Iterator[MirroredGroup]:
    """Makes this process rank 0 of a simulated job of `size` ranks, with `node` ranks on each node."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # This registers the backend.

    host_group = MirroredGroup(size, node, device)
    names = "all_to_all_single all_gather_into_tensor reduce_scatter_tensor all_reduce isend irecv"
    dist.init_process_group("fake", store=HashStore(), rank=0, world_size=size)
    try:
        with replacing({name: getattr(host_group, name) for name in names.split()}):
            yield host_group
    finally:
        dist.destroy_process_group()
