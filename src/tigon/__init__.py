"""Tigon trains Qwen3-VL, Qwen3 and Llama on its own C++ and CUDA kernels."""

from typing import TYPE_CHECKING

from tigon.errors import TigonError

if TYPE_CHECKING:
    from tigon.models.patcher import accelerate

__all__ = ["TigonError", "accelerate"]


def __getattr__(name: str) -> object:
    # Importing torch takes seconds, which `tigon --help` and a mistyped config should not cost.
    if name == "accelerate":
        from tigon.models.patcher import accelerate

        return accelerate
    raise AttributeError(f"module 'tigon' has no attribute {name!r}")
