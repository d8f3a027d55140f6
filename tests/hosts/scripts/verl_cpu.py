"""A CPU platform for verl's registry. VERL_USE_EXTERNAL_MODULES loads it, and VERL_PLATFORM names it."""

from types import ModuleType

import torch
import torch.distributed.fsdp
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry

# verl logs the device's memory, of which torch keeps no account on a CPU.
_COUNTERS = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")
_DEVICE = ModuleType("cpu")
vars(_DEVICE).update(vars(torch.cpu) | dict.fromkeys(_COUNTERS, lambda: 0))
vars(_DEVICE).update(empty_cache=lambda: None, mem_get_info=lambda: (0, 0), get_device_name=lambda: "CPU")


class _Index(str):
    """verl uses a device's index both as a device and after a colon in its name."""

    def __format__(self, _):
        return "0"


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    device_name = "cpu"
    device_module = _DEVICE

    def is_available(self):
        return True

    def current_device(self):
        return _Index("cpu")

    def communication_backend_name(self):
        return "gloo"


# torch lets FSDP1 broadcast its first weights only from a GPU, though gloo does that as well.
torch.distributed.fsdp._init_utils._check_module_states_for_sync_module_states = lambda _: None
