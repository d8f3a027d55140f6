"""transformers' image processor for Qwen, in the form that needs no torchvision."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

_PACKAGE = "transformers.models.qwen2_vl"


def image_processor_class() -> Any:
    if find_spec(module := f"{_PACKAGE}.image_processing_pil_qwen2_vl"):
        return import_module(module).Qwen2VLImageProcessorPil
    # In transformers 5.3, the plain name is the one on Pillow.
    return import_module(f"{_PACKAGE}.image_processing_qwen2_vl").Qwen2VLImageProcessor
