"""Presents a checkpoint's stacked experts as three matrices for each expert."""

from dataclasses import replace

import torch

from tigon.checkpoint.reader import STACKED_EXPERTS, Checkpoint


class SeparateExperts(Checkpoint):
    """Splits experts that are stacked in transformers' own orientation, as Qwen3.5's are.

    transformers applies FP8 scales only to experts that are stored one by one.
    """

    def __init__(self, base: Checkpoint) -> None:
        self._base, self.folder, self.tensors = base, base.folder, {}
        self._places: dict[str, tuple[str, int, slice]] = {}
        for name, stored in base.tensors.items():
            if not STACKED_EXPERTS.fullmatch(name):
                self.tensors[name] = stored
                continue
            experts, _, weight = name.rpartition(".")
            parts = weight.removesuffix("_proj").split("_")
            count, rows, columns = stored.shape
            rows //= len(parts)
            for expert in range(count):
                for index, part in enumerate(parts):
                    matrix = f"{experts}.{expert}.{part}_proj.weight"
                    self.tensors[matrix] = replace(stored, shape=torch.Size([rows, columns]))
                    self._places[matrix] = name, expert, slice(index * rows, (index + 1) * rows)

    def read(self, name: str) -> torch.Tensor:
        if name not in self._places:
            return self._base.read(name)
        stacked, expert, rows = self._places[name]
        return self._base.read(stacked)[expert, rows]
