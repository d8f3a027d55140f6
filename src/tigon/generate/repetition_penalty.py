"""transformers' repetition penalty, applied on the device so that a CUDA graph can replay it."""

import torch
from torch import Tensor


class RepetitionPenalty:
    """Makes the tokens of each slot's prompt and completion less likely, however often they have occurred.

    `tokens` is the [slots, max_new_tokens] buffer that the sampler fills. The places in it and in the
    prompts' buffer that hold no token repeat one that is penalised anyway, so no step needs any lengths.
    """

    def __init__(self, penalty: float, tokens: Tensor, max_prompt_tokens: int) -> None:
        self._penalty, self._tokens = penalty, tokens.zero_()
        self._prompts = tokens.new_zeros(len(tokens), max_prompt_tokens)

    def start(self, slot: int, prompt: Tensor) -> None:
        """Gives a slot a new prompt, and forgets its earlier sequence."""
        for history in (self._prompts, self._tokens):
            history[slot] = int(prompt[0])
        self._prompts[slot, : len(prompt)].copy_(prompt.int(), non_blocking=True)

    def apply(self, logits: Tensor) -> Tensor:
        """Returns the penalised logits in fp32, as transformers has them. It may overwrite its argument."""
        logits, seen = logits.float(), torch.cat([self._prompts, self._tokens], 1).long()
        scores = logits.gather(1, seen)
        return logits.scatter_(
            1, seen, torch.where(scores < 0, scores * self._penalty, scores / self._penalty)
        )
