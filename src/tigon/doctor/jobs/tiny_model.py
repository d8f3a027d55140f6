"""A tiny Qwen3 on Tigon's kernels in fp32, beside stock transformers in fp64 on the CPU."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Qwen3Config, Qwen3ForCausalLM

from tigon.models.patch.accelerate import accelerate
from tigon.reference.compare import errors

_VOCABULARY, _LENGTH = 512, 33
_SHAPE = {
    "vocab_size": _VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "use_cache": False,
}


class TinyModel:
    """A model and a batch with their fp64 gradients. Every process draws the same ones."""

    def __init__(self, device: torch.device, samples: int) -> None:
        torch.manual_seed(0)
        model: torch.nn.Module = Qwen3ForCausalLM(Qwen3Config.from_dict(dict(_SHAPE)))
        tokens = torch.randint(_VOCABULARY, (samples, _LENGTH))
        stock = copy.deepcopy(model).double()
        loss = F.cross_entropy(stock(input_ids=tokens).logits[:, :-1].mT, tokens[:, 1:])
        self._exact = [part.flatten() for part in torch.autograd.grad(loss, list(stock.parameters()))]
        self._model, self._tokens = model.to(device), tokens.to(device)
        accelerate(self._model)

    def gradients(self, samples: slice) -> Tensor:
        """Returns those samples' share of the whole batch's gradients, as one flat tensor."""
        tokens, labelled = self._tokens[samples], self._tokens[:, 1:].numel()
        loss = self._model(input_ids=tokens, labels=tokens, num_items_in_batch=labelled).loss
        parts = torch.autograd.grad(loss, list(self._model.parameters()))
        return torch.cat([part.flatten() for part in parts])

    def error(self, gradients: Tensor) -> float:
        """Returns the largest error of any parameter's gradient, relative to its norm."""
        parts = gradients.cpu().split([len(exact) for exact in self._exact])
        return max(errors(part, exact)[0] for part, exact in zip(parts, self._exact, strict=True))
