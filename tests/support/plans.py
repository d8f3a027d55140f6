"""Helpers that plan jobs for hypothetical clusters."""

from functools import cache
from pathlib import Path

from tigon.config.load import read_config
from tigon.plan.cluster import hypothetical_cluster
from tigon.plan.lengths import Lengths
from tigon.plan.meta_model import MetaModel
from tigon.plan.resolve import Resolver, step_settings
from tigon.plan.shapes import BatchShape
from tigon.plan.what_if import answer
from tigon.runtime.gpus import find_gpu

LLAMA_1B, VL_8B, MOE_30B = "meta-llama/Llama-3.2-1B", "Qwen/Qwen3-VL-8B", "Qwen/Qwen3-VL-30B-A3B"
_USUAL = {
    "dataset": "absent",
    "output_dir": "out",
    "finetuning_type": "full",
    "bf16": True,
    "cutoff_len": 4096,
}


def resolved_on_the_cpu(config, model_config, ranks, method=None):
    meta_model = MetaModel(model_config, step_settings(config, method or config.method, on_gpu=False))
    return Resolver(config, meta_model, ranks, min(8, ranks), None).resolve(
        Lengths([BatchShape.of(7, [8], [])])
    )


def config_for(model, **keys):
    first, *rest = (
        f"--{key}={value}" for key, value in (_USUAL | {"model_name_or_path": model} | keys).items()
    )
    return read_config(Path(first), rest)[0]


@cache
def ask(model, gpus=1, gpu="h100", tokens=None, top=1, **keys):
    return answer(config_for(model, **keys), hypothetical_cluster(find_gpu(gpu), gpus), top, tokens)


def best(model, gpus=1, **keys):
    return ask(model, gpus, **keys).options[0].choice
