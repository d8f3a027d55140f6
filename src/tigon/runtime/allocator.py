"""The setting of torch's GPU allocator that the memory plan relies on. This does not import torch."""

import os
import sys

_SETTING = "expandable_segments:True"


def prefer_expandable_segments() -> None:
    """Batches change size at every step, and fixed segments would leave gaps that the memory plan ignores.

    The user's own allocator settings are left alone.
    """
    if os.environ.keys() & {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"}:
        return
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = _SETTING
    if (torch := sys.modules.get("torch")) and torch.cuda.is_available():  # It may have read the variable.
        torch._C._accelerator_setAllocatorSettings(_SETTING)
