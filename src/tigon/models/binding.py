"""Remembers what was read from a layer's modules, for as long as none of them changes.

Reading a layer takes far longer than launching its kernels. But a user may add a hook or a wrapper at any
time, PEFT switches adapters, and FSDP swaps weights. So each call checks that every attribute of every module
is still the very object that it was, which is one loop inside the interpreter.
"""

from collections.abc import Callable, Hashable, Iterator
from itertools import chain
from operator import attrgetter, is_
from typing import Any, Generic, TypeVar

from torch import nn

Bound = TypeVar("Bound")

# A reference model may be the same layer without its adapters, and evaluation has no dropout.
_MAX_BINDINGS = 3
_END = (object(),)  # With this at the end of both sequences, a change of length shows as a difference.
_forward = attrgetter("forward")


class _Snapshot:
    """The attributes of a module, its submodules and their configs, with the items of any containers."""

    def __init__(self, root: nn.Module) -> None:
        self._modules = list(root.modules())
        self._classes = list(set(map(type, self._modules)))
        tables = [vars(module) for module in self._modules]
        configs = {
            id(config): config for table in tables if hasattr(config := table.get("config"), "__dict__")
        }
        tables += map(vars, configs.values())
        containers = [
            *tables,
            *(each for table in tables for each in table.values() if isinstance(each, dict | list | set)),
        ]
        # Most containers are tables of hooks, and empty. A dict's view follows its changes.
        self._empty = [each for each in containers if not each]
        self._filled = [dict.values(each) if isinstance(each, dict) else each for each in containers if each]
        self._objects = list(self._current())
        # A frozen reference swaps in adapters of its own for each of its passes.
        self.base_weights = [id(weight) for name, weight in root.named_parameters() if ".lora_" not in name]

    def holds(self) -> bool:
        return all(map(is_, self._current(), self._objects)) and not any(self._empty)

    def _current(self) -> Iterator[Any]:
        return chain(*self._filled, map(type, self._modules), map(_forward, self._classes), _END)


class Bindings(Generic[Bound]):
    """The latest results of binding one layer."""

    def __init__(self) -> None:
        self._entries: list[tuple[Hashable, _Snapshot, Bound]] = []

    def __reduce__(self) -> tuple[type[object], tuple[()]]:
        """A copied or pickled model binds its own layers."""
        return Bindings, ()

    def get(self, layer: nn.Module, key: Hashable, bind: Callable[..., Bound], *arguments: Any) -> Bound:
        """Returns bind(layer, *arguments), which may depend only on the layer's modules and on `key`."""
        for bound_key, snapshot, bound in self._entries:
            if bound_key == key and snapshot.holds():
                return bound
        bound, snapshot = bind(layer, *arguments), _Snapshot(layer)
        # An entry would keep weights alive that the layer no longer has.
        others = [entry for entry in self._entries if entry[1].base_weights == snapshot.base_weights]
        self._entries = [(key, snapshot, bound), *others][:_MAX_BINDINGS]
        return bound
