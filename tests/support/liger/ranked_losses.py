"""What each of two ranks computes with the losses of `tigon.liger`."""

import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from support.liger.loss_cases import CASES, results
from tigon import liger
from tigon.errors import TigonError


def on_own_rows(name):
    case = CASES[name]
    arguments = {
        key: value.chunk(2)[dist.get_rank()] if value.dim() and key != "lin_weight" else value
        for key, value in case.arguments().items()
    }
    return {key: value.tolist() for key, value in results(case.built_from(liger), arguments).items()}


def with_sharded(name, key):
    """The loss, or what it raised."""
    case = CASES[name]
    arguments = case.arguments()
    arguments[key] = distribute_tensor(arguments[key], init_device_mesh("cpu", (2,)), [Shard(0)])
    try:
        return results(case.built_from(liger), arguments)["loss"].item()
    except TigonError as error:
        return str(error)
