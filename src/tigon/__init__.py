"""Tigon trains Qwen3-VL, Qwen3.5, Qwen3 and Llama on its own C++ and CUDA kernels."""

from typing import TYPE_CHECKING

from tigon.errors import TigonError

if TYPE_CHECKING:
    from tigon.models.patch.accelerate import accelerate, restore
    from tigon.profile.callback import ProfileCallback
    from tigon.train.trainer import Trainer

__all__ = ["ProfileCallback", "TigonError", "Trainer", "accelerate", "restore"]


def __getattr__(name: str) -> object:
    if name in __all__:
        from tigon.versions import require_supported

        require_supported()
    # Importing torch takes seconds, which `tigon --help` and a mistyped config should not cost.
    if name in ("accelerate", "restore"):
        from tigon.models.patch import accelerate as accelerate_module

        return getattr(accelerate_module, name)
    if name == "ProfileCallback":
        from tigon.profile.callback import ProfileCallback

        return ProfileCallback
    if name == "Trainer":
        from tigon.train.trainer import Trainer

        return Trainer
    raise AttributeError(f"module 'tigon' has no attribute {name!r}")
