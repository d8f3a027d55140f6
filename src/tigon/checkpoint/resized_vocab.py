"""Gives a checkpoint's embedding and head the rows for added tokens."""

from dataclasses import replace
from pathlib import Path

import torch

from tigon.checkpoint.reader import Checkpoint
from tigon.models.spec import ModelSpec

_VOCABULARY_MULTIPLE = 64


def vocabulary_for(tokens: int, vocab_size: int) -> int:
    """Returns the size of a vocabulary of `vocab_size` once it covers a tokenizer with this many tokens."""
    return vocab_size if tokens <= vocab_size else -(-tokens // _VOCABULARY_MULTIPLE) * _VOCABULARY_MULTIPLE


class ResizedVocab(Checkpoint):
    """A checkpoint whose side files are those in `folder`, and whose vocabulary is at least `vocab_size`.

    It keeps `owner` alive, since a temporary folder lasts only as long as its owner.
    """

    def __init__(
        self, base: Checkpoint, folder: Path, spec: ModelSpec, vocab_size: int, owner: object = None
    ) -> None:
        self._base, self.folder, self._owner = base, folder, owner
        self.tensors = dict(base.tensors)
        for name, stored in base.tensors.items():
            if name.endswith((f"{spec.embedding}.weight", f"{spec.head}.weight")):
                rows = max(stored.shape[0], vocab_size)
                self.tensors[name] = replace(stored, shape=torch.Size([rows, *stored.shape[1:]]))

    def read(self, name: str) -> torch.Tensor:
        old = self._base.read(name)
        if old.shape == self.tensors[name].shape:
            return old
        # New rows lie near the mean. The fixed seed gives the same rows at each read, and to both tied
        # weights.
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(self.tensors[name].shape[0] - len(old), old.shape[1], generator=generator)
        new = old.mean(0, dtype=torch.float32) + noise / old.shape[1] ** 0.5
        return torch.cat([old, new.to(old.dtype)])
