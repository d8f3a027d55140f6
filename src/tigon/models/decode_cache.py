"""The KV cache of Tigon's decoder, which also holds the recurrent states of linear attention layers."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.models.families import spec_of
from tigon.ops.decoding import KvCache, StateField


class SequenceLimits(NamedTuple):
    """The fields of the same names in `KvCache`."""

    max_seqlen: int
    max_prompt_length: int
    group_size: int


class DecodeCache:
    """Keys, values and recurrent states for `rows` sequences that are decoded at once.

    A sequence starts from one of `prompt_slots` prefilled prompts, and shares that prompt's keys and values.
    """

    def __init__(
        self,
        model: Any,
        rows: int,
        prompt_slots: int,
        tokens: int,
        limits: SequenceLimits,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.rows, self._limits = rows, limits
        self.state = torch.zeros(len(StateField), rows, dtype=torch.int32, device=device)
        spec = spec_of(model)
        attending = list(filter(None, map(spec.attention_of, spec.layers_of(model))))
        recurrent = list(filter(None, map(spec.linear_attention_of, spec.layers_of(model))))
        width = 2 * spec.dims(model.config).kv_heads
        self.keys = {
            block.layer_idx: torch.empty(tokens, width * block.head_dim, dtype=dtype, device=device)
            for block in attending
        }
        # All layers' states share one tensor of each kind, so that starting a sequence takes two copies.
        self._recurrent = {block.layer_idx: index for index, block in enumerate(recurrent)}
        self._states: list[Tensor] = []
        for block in recurrent[:1]:
            shape = len(recurrent), rows + prompt_slots
            heads = block.num_v_heads, block.head_k_dim, block.head_v_dim
            self._states = [
                torch.zeros(*shape, block.conv_dim, block.conv_kernel_size, dtype=dtype, device=device),
                torch.zeros(*shape, *heads, dtype=torch.float32, device=device),
            ]

    def cached(self, layer: int) -> KvCache:
        """An attention layer's keys and values."""
        return KvCache(self.state, self.keys[layer], *self._limits)

    def running_states(self, layer: int) -> list[Tensor]:
        """The convolution's last inputs and the recurrent state of each running sequence."""
        return [each[self._recurrent[layer], : self.rows] for each in self._states]

    def prompt_states(self, layer: int) -> list[Tensor]:
        """The convolution's last inputs and the recurrent state of each prefilled prompt."""
        return [each[self._recurrent[layer], self.rows :] for each in self._states]

    def start_from(self, slot: int, row: int) -> None:
        """Copies a prompt's recurrent states to the sequence that continues it."""
        for each in self._states:
            each[:, row] = each[:, self.rows + slot]


class Prefill(NamedTuple):
    """Where in a DecodeCache a pass over prompts stores their keys, values and states."""

    cache: DecodeCache
    token_rows: Tensor  # int64: each token's row in the cache
    prompt_slots: Tensor  # int64: each prompt's slot

    def store_keys(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.cache.keys[layer].index_copy_(0, self.token_rows, torch.cat([keys, values], 1))

    def store_states(self, layer: int, *states: Tensor) -> None:
        for stored, new in zip(self.cache.prompt_states(layer), states, strict=True):
            stored.index_copy_(0, self.prompt_slots, new)
