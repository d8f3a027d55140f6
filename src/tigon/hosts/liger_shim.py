"""A stand-in for the `liger_kernel` package in this process, whether or not Liger is installed."""

import sys
from collections.abc import Iterator, Sequence
from importlib import metadata
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from tigon.errors import TigonError

_PACKAGE = "liger_kernel"
_VERSION = "0.8.2"  # `tigon.liger` has the signatures of this release.
_LIGER_PREFIXES = (
    "Liger",
    "AutoLiger",
    "liger_",
    "apply_liger_kernel_to_",
    "_apply_",
    "_patch_",
    "lce_forward",
)


def install_liger_shim() -> None:
    """Makes every import of `liger_kernel` resolve to `tigon.liger`."""
    if any(isinstance(finder, _Finder) for finder in sys.meta_path):
        return
    sys.meta_path.insert(0, _Finder())
    # Whoever imported Liger first may hold on to its modules.
    for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
        vars(sys.modules.pop(name)).update(_exports())


def remove_liger_shim() -> None:
    """Lets later imports find the real `liger_kernel`, if it is installed."""
    for finder in [finder for finder in sys.meta_path if isinstance(finder, _Finder)]:
        sys.meta_path.remove(finder)
        for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
            del sys.modules[name]


def _exports() -> dict[str, Any]:
    from tigon import liger
    from tigon.liger import patching

    return {name: getattr(liger, name) for name in liger.__all__} | {
        "_apply_liger_kernel": patching.apply_to_type,
        "_apply_liger_kernel_to_instance": patching.apply_to_instance,
        "MODEL_TYPE_TO_APPLY_LIGER_FN": patching.APPLIERS,
    }


def _attribute(name: str) -> Any:
    if name == "__version__":
        return _VERSION
    if name.startswith((*_LIGER_PREFIXES, "MODEL_TYPE_")):
        return _exports().get(name) or _unsupported(name)
    raise AttributeError(f"Tigon stands in for {_PACKAGE} here, and has no {name}")


def _unsupported(name: str) -> type:
    """Returns a placeholder that fails only when called, since trainers import more than they use."""

    def refuse(*_: object, **__: object) -> NoReturn:
        from tigon import liger

        raise TigonError(
            f"This job uses Liger's {name}, which Tigon does not have. Turn its Liger switch off, or run it "
            f"without Tigon. Tigon has {', '.join(liger.__all__)}."
        )

    return type(name, (), {"__new__": refuse, "apply": refuse})


class _Distribution(metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        fields = f"Metadata-Version: 2.1\nName: liger-kernel\nVersion: {_VERSION}\n"
        return {"METADATA": fields, "top_level.txt": _PACKAGE}.get(filename)

    def locate_file(self, path: str | PathLike[str]) -> Path:
        return Path(__file__).parent / path


class _Finder(metadata.DistributionFinder, Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.partition(".")[0] == _PACKAGE else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _attribute

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        wanted = getattr(context, "name", None)
        if wanted is None or wanted.lower().replace("-", "_") == _PACKAGE:
            yield _Distribution()
