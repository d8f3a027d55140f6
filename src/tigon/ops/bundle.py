"""Frozen dataclasses of tensors that move between devices as one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Bundle:
    def to(self, device: torch.device | str) -> Self:
        # Only copies to a GPU may be asynchronous, because the host may read a copy to the CPU at once.
        to_gpu = torch.device(device).type == "cuda"
        return self._map(lambda tensor: tensor.to(device, non_blocking=to_gpu))

    def record_stream(self, stream: torch.cuda.Stream) -> None:
        def record(tensor: Tensor) -> Tensor:
            tensor.record_stream(stream)
            return tensor

        self._map(record)

    def pin_memory(self) -> Self:
        return self._map(Tensor.pin_memory)

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        changed: dict[str, Any] = {
            name: change(value) if isinstance(value, Tensor) else value._map(change)
            for name, value in vars(self).items()
            if isinstance(value, Tensor | Bundle)
        }
        return replace(self, **changed)
