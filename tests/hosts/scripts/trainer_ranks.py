"""One of two ranks. Trains cases under Trainer with each way of sharding, and saves what came of them."""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

import deepspeed
import torch
import torch.distributed as dist
from accelerate import DistributedType, ParallelismConfig, PartialState
from transformers import TrainerCallback
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

sys.path.insert(0, str(Path(__file__).parents[2]))
from support.hosts.trainer_cases import CASES, model_of, trainer_of

_ON_HOST = {"device": "cpu"}
_STAGE_3 = {"stage": 3, "stage3_gather_16bit_weights_on_model_save": True}


def stage_3_limits(values, prefetched):
    """ZeRO-3's own limits are so large that it would gather a small model once and keep it."""
    limits = dict.fromkeys(("stage3_max_reuse_distance", "stage3_max_live_parameters"), values)
    return (
        _STAGE_3
        | limits
        | {"stage3_prefetch_bucket_size": prefetched, "stage3_param_persistence_threshold": 0}
    )


ZERO = {
    "zero1": {"stage": 1},
    "zero2": {"stage": 2},
    "zero2_offload": {"stage": 2, "offload_optimizer": _ON_HOST},
    "zero3": stage_3_limits(0, 0),
    "zero3_offload": stage_3_limits(80_000, 4_000)
    | {"offload_optimizer": _ON_HOST, "offload_param": _ON_HOST},
    "zero3_defaults": _STAGE_3 | {"stage3_param_persistence_threshold": 100},
}
gathered = Counter()


def counting(gather):
    def counted(output_tensor, *arguments, **options):
        gathered.update(calls=1, values=output_tensor.numel())
        return gather(output_tensor, *arguments, **options)

    return counted


class GatherCounter(TrainerCallback):
    """Leaves out the first step, in which ZeRO-3 learns the order of the modules."""

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 1:
            gathered.clear()
        self.counts = dict(gathered)


def let_accelerate_shard_on_the_cpu():
    """It offers FSDP and DeepSpeed only where it finds an accelerator, though both run over gloo."""
    PartialState._prepare_backend = lambda *_: ("gloo", DistributedType.MULTI_GPU)
    PartialState.set_device = lambda state: setattr(state, "device", torch.device("cpu"))


def settings_of(sharding):
    if sharding == "ddp":
        return {"use_cpu": True, "ddp_find_unused_parameters": False}
    let_accelerate_shard_on_the_cpu()
    if sharding == "fsdp2":
        mesh = ParallelismConfig(dp_shard_size=2)
        return {"fsdp": True, "fsdp_config": {"version": 2}, "parallelism_config": mesh}
    zero = {"reduce_bucket_size": 20_000, "allgather_bucket_size": 20_000} | ZERO[sharding]
    automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
    config = dict.fromkeys(automatic, "auto") | {"zero_force_ds_cpu_optimizer": False}
    return {"deepspeed": config | {"zero_optimization": zero}}


def train(sharding, name, system):
    unset_hf_deepspeed_config()
    case, folder = CASES[name], Path(f"{sharding}-{name}-{system}")
    settings = settings_of(sharding) | {
        "gradient_accumulation_steps": 2,
        "use_liger_kernel": system == "tigon",
    }
    trainer = trainer_of(case, model_of(case), folder, **settings)
    trainer.add_callback(counter := GatherCounter())
    trainer.train()
    trainer.evaluate()
    weights = trainer.accelerator.get_state_dict(trainer.model_wrapped)
    if trainer.is_world_process_zero():
        torch.save(
            {"weights": weights, "log": trainer.state.log_history, "gathered": counter.counts}, f"{folder}.pt"
        )


parser = argparse.ArgumentParser()
parser.add_argument("--local_rank")  # The deepspeed launcher adds it.
parser.add_argument("runs", type=Path)
# It would spend minutes compiling an all-reduce that only inference uses.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
dist.init_process_group("gloo")
dist.all_gather_into_tensor = counting(dist.all_gather_into_tensor)
for run in json.loads(parser.parse_args().runs.read_text()):
    print("training", *run)
    train(*run)
dist.destroy_process_group()
