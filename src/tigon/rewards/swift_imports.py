"""Lets a reward file that was written for ms-swift be imported where ms-swift is not installed."""

import importlib.util
import logging
import sys
from collections import defaultdict
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_SUBMODULES = ("plugin", "rewards", "orm", "utils")
_REGISTRIES = ("orms", "prms", "rm_plugins", "multi_turns", "envs", "context_managers")
_ORM_MODULES = ("swift.rewards", "swift.rewards.orm", "swift.plugin", "swift.plugin.orm")


class ORM:
    """The base class of ms-swift's rewards."""

    def __init__(self, args: object = None, **_: object) -> None:
        self.args = args


class _SwiftModules(MetaPathFinder, Loader):
    """Provides every module below `swift`, since a plugin file often also defines schedulers and the like."""

    def __init__(self) -> None:
        self._registries: dict[str, dict[str, Any]] = defaultdict(dict)

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == "swift" else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = self._attribute

    def _attribute(self, name: str) -> object:
        if name.startswith("__") or name in _SUBMODULES:
            raise AttributeError(name)
        if name in ("ORM", "AsyncORM"):
            return ORM
        if name in _REGISTRIES:
            return self._registries[name]
        if name == "get_logger":
            return lambda *_, **__: logging.getLogger("swift")

        # A file may import and subclass any other name, but may not use it.
        def refuse(*_: object, **__: object) -> None:
            raise ImportError(f"{name} is part of ms-swift, which is not installed. Install ms-swift.")

        return type(name, (), {"__new__": refuse})


def provide_swift() -> None:
    """Makes `import swift` give stand-in modules, unless ms-swift is installed."""
    installed = importlib.util.find_spec("swift")
    if not (installed and installed.origin):  # A mere folder of that name has no origin.
        sys.meta_path.insert(0, _SwiftModules())


def registered_rewards() -> dict[str, Any]:
    """Returns the entries that a reward file has added to `orms`."""
    modules = [module for name, module in sys.modules.items() if name in _ORM_MODULES]
    entries = (entry for module in modules for entry in getattr(module, "orms", {}).items())
    return {name: each for name, each in entries if not getattr(each, "__module__", "").startswith("swift.")}
