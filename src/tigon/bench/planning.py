"""Plans a benchmark's case as `tigon train` plans a config, with the same resolver."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tigon.bench.samples import counts_of
from tigon.bench.weights import model_config
from tigon.bench.workloads import Case, SampleShape
from tigon.config.load import read_config
from tigon.plan.cluster import Cluster
from tigon.plan.lengths import Lengths
from tigon.plan.meta_model import MetaModel
from tigon.plan.resolve import Resolved, Resolver, step_settings
from tigon.plan.shapes import BatchShape


def workload_settings(case: Case) -> list[str]:
    """Returns the case as command-line overrides of `tigon train`."""
    workload, lora = case.workload, case.workload.lora
    settings: dict[str, object] = {
        "model_name_or_path": workload.name,
        "dataset": workload.name,
        "output_dir": workload.name,
        "finetuning_type": "lora" if lora else "full",
        "freeze_vision_tower": workload.freeze_vision_tower,
        "freeze_multi_modal_projector": False,
        "gradient_accumulation_steps": workload.micro_batches_per_step,
        case.precision: True,
    }
    if case.fp8:
        settings["fp8"] = True
    if lora:
        settings |= {"lora_target": ",".join(lora.targets), "lora_rank": lora.rank, "lora_alpha": lora.alpha}
        settings["lora_dropout"] = lora.dropout
    return [f"--{key}={value}" for key, value in settings.items()]


def planned(
    case: Case, cluster: Cluster, dataset: Iterable[SampleShape] | None = None, **keys: object
) -> Resolved:
    """Returns what `tigon train` would plan for the case, as a config with these keys.

    `dataset` has the samples that the planner reads. By default they are the workload's micro-batch.
    """
    workload = case.workload
    keys = {"per_device_train_batch_size": len(workload.micro_batch), **keys}
    first, *rest = [*workload_settings(case), *(f"--{key}={value}" for key, value in keys.items())]
    config, _ = read_config(Path(first), rest)
    settings = replace(step_settings(config, config.method, on_gpu=True), deepstack_is_projector=True)
    model = model_config(workload.architecture)
    meta_model = MetaModel(model, settings)
    samples = workload.micro_batch if dataset is None else dataset
    lengths = Lengths(BatchShape.of(*counts_of([sample], model)) for sample in samples)
    return Resolver(config, meta_model, cluster.gpus, cluster.node, cluster).resolve(lengths)
