"""Random initial weights, behind the interface of a checkpoint."""

import zlib
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from tigon.checkpoint.load import new_model
from tigon.checkpoint.reader import Checkpoint, StoredTensor
from tigon.models.families import spec_of
from tigon.models.initialization import fill_vector
from tigon.models.locations import Role, locate


class RandomInit(Checkpoint):
    """A checkpoint of random weights.

    Each tensor depends only on the seed and its name, so a rank can generate just the tensors that it holds.
    """

    def __init__(
        self,
        config: PreTrainedConfig,
        folder: Path,
        dtype: torch.dtype,
        device: torch.device,
        seed: int,
        owner: object = None,
    ) -> None:
        self.folder, self._owner = folder, owner  # The temporary folder lives as long as its owner.
        self._config, self._device, self._seed = config, device, seed
        self._model = model = new_model(config, folder, torch.device("meta"), dtype)
        self.tensors = {name: StoredTensor(folder, p.shape, dtype) for name, p in model.named_parameters()}

    def read(self, name: str) -> torch.Tensor:
        """Initialises a tensor as transformers does: matrices are normal, and the padding token's row is
        zero.
        """
        stored = self.tensors[name]
        values = torch.empty(stored.shape, dtype=stored.dtype, device=self._device)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(f"{self._seed} {name}".encode()))
        if len(stored.shape) == 1:
            return fill_vector(self._model, name, values, generator)
        spec = spec_of(self._config)
        location = locate(spec, name)
        config: Any = (
            spec.vision_config(self._config) if location.is_vision else self._config.get_text_config()
        )
        values.normal_(std=config.initializer_range, generator=generator)
        if location.role is Role.EMBEDDING and getattr(config, "pad_token_id", None) is not None:
            values[config.pad_token_id] = 0
        return values
