"""Lets a trainer's ranks use DeepSpeed over gloo, which accelerate offers only beside an accelerator."""

import os

from tigon.hosts.import_hooks import after_import


def pretend_to_have_devices(accelerate):
    import deepspeed
    import torch

    # It would spend minutes compiling an all-reduce that only inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    torch.distributed.init_process_group("gloo")
    accelerate.PartialState._prepare_backend = lambda *_: ("gloo", accelerate.DistributedType.MULTI_GPU)
    accelerate.PartialState.set_device = lambda self: setattr(self, "device", torch.device("cpu"))


if "LOCAL_RANK" in os.environ:
    after_import("accelerate", pretend_to_have_devices)
