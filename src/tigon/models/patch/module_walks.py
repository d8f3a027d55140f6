"""Quicker `train` and `num_parameters`, which Trainer calls for every micro-batch.

With adapters a model has thousands of modules, and torch's recursive walks over them take a tenth of a step.
These walk one flat list. They cache nothing, so they follow any change to the model.
"""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from tigon.models.patch.modules import Bound

_STOCK_TRAIN = (nn.Module.train, PreTrainedModel.train)


def use_flat_walks(model: nn.Module) -> None:
    """Gives the instance the quicker methods, except those that a user has replaced."""
    for method in (train, num_parameters):
        name = method.__name__
        if getattr(type(model), name) is getattr(PreTrainedModel, name):
            vars(model).setdefault(name, Bound(method, model))


def use_stock_walks(module: nn.Module) -> None:
    """Undoes `use_flat_walks`."""
    for method in (train, num_parameters):
        if getattr(vars(module).get(method.__name__), "func", None) is method:
            delattr(module, method.__name__)


def train(self: Any, mode: bool = True) -> Any:
    """The model's `train`, which returns at once if it would change nothing."""
    parts = _modules(self)[1:]
    is_set = self.training is mode and all(
        part.training is mode and "train" not in vars(part) for part in parts
    )
    if is_set and {type(part).train for part in parts} <= set(_STOCK_TRAIN):
        return self
    return type(self).train(self, mode)


def num_parameters(self: Any, *positional: Any, **named: Any) -> Any:
    """The model's `num_parameters`. It answers Trainer's call itself, and leaves others to transformers."""
    if positional or named != {"exclude_embeddings": True} or getattr(self, "is_loaded_in_4bit", False):
        return type(self).num_parameters(self, *positional, **named)
    modules = _modules(self)
    sizes = {id(p): p.numel() for module in modules for p in module._parameters.values() if p is not None}
    embeddings = {
        id(module._parameters.get("weight")) for module in modules if isinstance(module, nn.Embedding)
    }
    return sum(sizes.values()) - sum(sizes.get(key, 0) for key in embeddings)


def _modules(model: nn.Module) -> list[Any]:
    """The model and all the modules in it. One that is shared occurs more than once."""
    found: list[Any] = [model]
    for module in found:
        if children := module._modules:
            found += [child for child in children.values() if child is not None]
    return found
