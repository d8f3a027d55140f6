"""What the layers remember of the sequences being decoded: keys and values, or the delta rule's states."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tigon.ops.decoding import Cached, Field


class DecodeCache:
    """`rows` sequences run at once. They start from prompts that wait in `places`, and share their keys."""

    def __init__(
        self,
        text: Any,
        rows: int,
        places: int,
        tokens: int,
        longest: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.rows, self._longest = rows, longest
        self.state = torch.zeros(len(Field), rows, dtype=torch.int32, device=device)
        attending = [layer.self_attn for layer in text.layers if hasattr(layer, "self_attn")]
        recurrent = [layer.linear_attn for layer in text.layers if hasattr(layer, "linear_attn")]
        width = 2 * text.config.num_key_value_heads
        self.keys = {
            block.layer_idx: torch.empty(tokens, width * block.head_dim, dtype=dtype, device=device)
            for block in attending
        }
        # All layers' lie in one tensor, so that a sequence starts with two copies.
        self._recurrent = {block.layer_idx: index for index, block in enumerate(recurrent)}
        self._states: list[Tensor] = []
        for block in recurrent[:1]:
            shape, heads = (
                (len(recurrent), rows + places),
                (block.num_v_heads, block.head_k_dim, block.head_v_dim),
            )
            self._states = [
                torch.zeros(*shape, block.conv_dim, block.conv_kernel_size, dtype=dtype, device=device),
                torch.zeros(*shape, *heads, dtype=torch.float32, device=device),
            ]

    def cached(self, layer: int) -> Cached:
        return Cached(self.state, self.keys[layer], self._longest)

    def running_states(self, layer: int) -> list[Tensor]:
        """The convolution's last inputs, and the recurrence's state."""
        return [each[self._recurrent[layer], : self.rows] for each in self._states]

    def waiting_states(self, layer: int) -> list[Tensor]:
        return [each[self._recurrent[layer], self.rows :] for each in self._states]

    def start_from(self, place: int, row: int) -> None:
        for each in self._states:
            each[:, row] = each[:, self.rows + place]


class Prefill(NamedTuple):
    """Where a pass over prompts leaves their pasts."""

    pasts: DecodeCache
    token_rows: Tensor  # int64, in the cache
    places: Tensor  # int64, for each prompt

    def keep_keys(self, layer: int, keys: Tensor, values: Tensor) -> None:
        self.pasts.keys[layer].index_copy_(0, self.token_rows, torch.cat([keys, values], 1))

    def keep_states(self, layer: int, *states: Tensor) -> None:
        for waiting, own in zip(self.pasts.waiting_states(layer), states, strict=True):
            waiting.index_copy_(0, self.places, own)
