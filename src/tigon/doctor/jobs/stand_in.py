"""Makes a job's stand-in: the same layout and layer shapes, small enough for its ranks to share a device."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from transformers import PreTrainedConfig

from tigon.checkpoint.hub import SIDE_FILES, find_model, model_config_named
from tigon.checkpoint.model_files import SHARD_BYTES, write_index
from tigon.checkpoint.random_init import RandomInit
from tigon.checkpoint.writer import TensorEntry, split_into_files, write_files
from tigon.config.keys.data import DatasetKeys
from tigon.config.keys.output import CheckpointKeys, EvaluationKeys, HubKeys, OutputKeys
from tigon.config.keys.training import BatchKeys
from tigon.config.load import checked_config
from tigon.config.mock_data import MOCK
from tigon.config.schema import TrainConfig
from tigon.data.form import DataForm
from tigon.doctor.jobs.training import CONFIG_NAME
from tigon.errors import TigonError
from tigon.models.architectures import MEDIA_TOKENS
from tigon.models.families import spec_of
from tigon.objectives.registry import objective_of
from tigon.ops.layer import Recompute
from tigon.parallel.layout import KEYS, Layout, divisors
from tigon.plan.choice import Choice, layout_settings
from tigon.plan.cluster import GIB, Cluster, hypothetical_cluster, local_gpu
from tigon.plan.what_if import answer
from tigon.runtime import storage
from tigon.runtime.gpus import MEASURED, find_gpu

# Everything that ranks exchange goes through sockets here, so these are bounded by time as much as by memory.
_LAYERS, _VIRTUAL_STAGES, _TOKENS, _VOCABULARY, _NEW_TOKENS = 2, 2, 1024, 16384, 16
_RANKS, _EXPERT_PARAMETERS, _FEWEST_TOKENS = 8, 1.5e9, 256
_PROCESS_BYTES = GIB  # This is for a CUDA context and NCCL's buffers, or for an interpreter with torch.
_LEARNING_RATE = 1e-4  # On one batch that repeats, this lowers the loss visibly at every step.
_DROPPED_SECTIONS = (OutputKeys, HubKeys, CheckpointKeys, EvaluationKeys, BatchKeys)
_DROPPED_KEYS = {
    *(key for section in _DROPPED_SECTIONS for key in section.model_fields),
    *(*KEYS.values(), "pipeline_layers", "lr_scheduler_kwargs", "warmup_ratio", "warmup_steps"),
    *("adapter_name_or_path", "ref_model_adapters", "eval_dataset", "val_size", "predict_with_generate"),
    *("reward_function", "reward_weights", "reward_kwargs", "train_from_scratch"),
}
# A random model earns the same from every real reward, which would leave no gradient.
_REWARD = """def compute_score(data_source, solution_str, ground_truth, extra_info):
    return sum(map(ord, solution_str)) % 7
"""


class _Cut(NamedTuple):
    layers: int
    experts: int
    tokens: int | None  # This is the length of a mock sample, or None where the config's own data is used.


def make_stand_in(
    config: TrainConfig, gpus: int, gpu: str | None, per_node: int | None, folder: Path
) -> dict[str, Any]:
    """Writes a model of random weights in `folder`. Returns its settings, and the two layouts to run."""
    on_gpu = torch.cuda.is_available() and not config.use_cpu
    device = torch.device("cuda", 0) if on_gpu else torch.device("cpu")
    kind = local_gpu(device) if on_gpu and not gpu else find_gpu(gpu or MEASURED)
    choice = _plan(config, hypothetical_cluster(kind, gpus, per_node))
    layout = replace(choice.layout, virtual=min(choice.layout.virtual, _VIRTUAL_STAGES), stage_layers=())
    while layout.ranks > _RANKS and len(divisors(layout.ranks)) > 2:
        layout = _on_fewer_ranks(layout)
    free = torch.cuda.mem_get_info(device)[0] if on_gpu else psutil.virtual_memory().available
    shared = Cluster(kind, layout.ranks, layout.node, _share(free, layout))

    whole = model_config_named(config.model_name_or_path)
    for cut in _cuts(config, whole, layout):
        model_config, model = _cut_model(whole, cut), folder / "-".join(map(str, ("model", *cut)))
        model_config.save_pretrained(model)
        settings = _settings(config, choice, cut, model, layout.ranks)
        trial = checked_config(settings | layout_settings(layout) | {"output_dir": folder}, CONFIG_NAME)
        found = answer(trial, shared, 1)
        if (fitted := found.options[0].choice) and fitted.fits:
            break
    else:
        raise TigonError(
            f"Even the smallest stand-in does not fit in the {free / GIB:.0f} GiB that are free."
        )
    _write_model(config, model_config, model, device, has_tokenizer=cut.tokens is None)

    dims = spec_of(whole).dims(whole)
    experts = f", {cut.experts} of {dims.experts} experts" * (cut.experts < dims.experts)
    data = f"mock samples of {cut.tokens:,} tokens" if cut.tokens else "the config's data"
    summary = (
        f"on {gpus} x {kind.name}, the job runs with {choice.layout}",
        f"its stand-in has {cut.layers} of {dims.layers} layers{experts} and {found.parameters:,} parameters",
        f"it trains on {data} and its ranks share {'one GPU, over NCCL' if on_gpu else 'the CPU, over gloo'}",
    )
    return {
        "summary": "\n".join(summary),
        "settings": settings,
        "first": _described(layout, free),
        "resumed": _described(_on_fewer_ranks(layout), free),
        "precision": "fp8" if config.gemm_format else config.step_precision.removeprefix("pure_"),
        "rolls_out": objective_of(config).rolls_out,
        "has_pairs": objective_of(config).data_form is DataForm.PAIR,
    }


def _share(free: int, layout: Layout) -> int:
    return max(0, free // layout.ranks - _PROCESS_BYTES)


def _described(layout: Layout, free: int) -> dict[str, object]:
    return {
        "size": layout.ranks,
        "node": layout.node,
        "memory_bytes": _share(free, layout),
        "settings": layout_settings(layout),
        "summary": f"{layout.ranks} ranks with {layout}" if layout.ranks > 1 else "one process",
    }


def _plan(config: TrainConfig, cluster: Cluster) -> Choice:
    found = answer(config, cluster, 1)
    if (choice := found.options[0].choice) and choice.fits:
        return choice
    remedies = f" It would with any of: {'; '.join(found.remedies)}." if found.remedies else ""
    raise TigonError(f"The whole job does not fit on {cluster.gpus} x {cluster.gpu.name}.{remedies}")


def _cuts(config: TrainConfig, model: PreTrainedConfig, layout: Layout) -> Iterator[_Cut]:
    """Yields ever smaller stand-ins. A layer's width never changes."""
    dims, stages = spec_of(model).dims(model), layout.pipeline * layout.virtual
    can_mock = objective_of(config).data_form not in (DataForm.PAIR, DataForm.PROMPT)
    tokens = min(config.cutoff_len, _TOKENS) if can_mock else None
    cut = _Cut(min(dims.layers, max(_LAYERS, stages)), dims.experts, tokens)
    top_k = model.get_text_config().num_experts_per_tok if dims.experts else 0
    while cut.experts > 2 * top_k and cut.experts % (2 * layout.expert) == 0:
        if cut.layers * cut.experts * 3 * dims.hidden_size * dims.mlp_width <= _EXPERT_PARAMETERS:
            yield cut
        cut = cut._replace(experts=cut.experts // 2)
    yield cut
    if tokens and tokens > _FEWEST_TOKENS:
        yield (cut := cut._replace(tokens=_FEWEST_TOKENS))
    if cut.layers > stages:
        yield cut._replace(layers=stages)


def _cut_model(whole: PreTrainedConfig, cut: _Cut) -> PreTrainedConfig:
    model = copy.deepcopy(whole)
    text: Any = model.get_text_config()
    text.num_hidden_layers = cut.layers
    if kinds := list(dict.fromkeys(getattr(text, "layer_types", None) or ())):
        text.layer_types = [kinds[layer % len(kinds)] for layer in range(cut.layers)]
    if cut.experts:
        text.num_experts = cut.experts
    if vision := spec_of(model).vision_config(model):
        vision.depth = min(vision.depth, _LAYERS)
        features = min(spec_of(model).dims(model).deepstack_layers, vision.depth, cut.layers)
        vision.deepstack_visual_indexes = list(range(features))
    if cut.tokens and text.vocab_size > _VOCABULARY:
        text.vocab_size = _VOCABULARY
        text.bos_token_id = text.eos_token_id = text.pad_token_id = None
        for token, key in enumerate(MEDIA_TOKENS if vision else ()):
            setattr(model, key, token)
    return model


def _settings(config: TrainConfig, choice: Choice, cut: _Cut, model: Path, ranks: int) -> dict[str, Any]:
    """Returns the config for the stand-in, with no layout, length or output folder."""
    batch = 2 * ranks  # Every rank accumulates, and every pipeline fills.
    recompute = max((level for level, blocks in choice.levels.items() if blocks), default=Recompute.NONE)
    dropped = _DROPPED_KEYS | ({"tokenized_path"} if config.dataset else set())
    if cut.tokens:
        dropped |= {*DatasetKeys.model_fields, "streaming", "tokenized_path", "interleave_probs"}
    settings = config.model_dump(mode="json", exclude_unset=True, exclude=dropped) | {
        "model_name_or_path": str(model),
        "global_batch_size": batch,
        "lr_scheduler_type": "constant",
        "lora_dropout": 0,  # Each rank would draw its own.
        "freeze_trainable_layers": 1 if config.freeze_trainable_layers > 0 else -1,
        "recompute": recompute.name.lower(),
        "logging_steps": 1,
        "save_strategy": "no",
    }
    if config.offload == "auto" and choice.offloads_optimizer:
        settings["offload"] = "optimizer"
    if config.ref_model:
        settings["ref_model"] = str(model)
    if cut.tokens:
        settings |= {"dataset": MOCK, "dataset_dir": str(model), "cutoff_len": cut.tokens}
        settings |= {"max_samples": batch, "learning_rate": _LEARNING_RATE}
    if not objective_of(config).rolls_out:
        return settings | {"per_device_train_batch_size": 1, "micro_batch_size": 1}
    (reward := model / "reward.py").write_text(_REWARD)
    limits = {"max_new_tokens": _NEW_TOKENS, "num_mini_batches": 2}
    return (
        settings
        | {key: min(getattr(config, key), limit) for key, limit in limits.items()}
        | {"reward_function": str(reward)}
    )


def _write_model(
    config: TrainConfig,
    model_config: PreTrainedConfig,
    folder: Path,
    device: torch.device,
    has_tokenizer: bool,
) -> None:
    source = find_model(config.model_name_or_path, SIDE_FILES) if has_tokenizer else None
    for name in SIDE_FILES:
        if source and (source / name).is_file() and not (folder / name).exists():
            storage.copy(source / name, folder / name)
    dtype = torch.float32 if config.step_precision == "fp32" else torch.bfloat16
    weights = RandomInit(model_config, folder, dtype, device, config.seed)
    entries = {
        name: TensorEntry(stored.shape, dtype, partial(map, weights.read, [name]))
        for name, stored in weights.tensors.items()
    }
    files = split_into_files(entries, "model", SHARD_BYTES)
    write_index(files, folder)
    write_files(folder, files)


def _on_fewer_ranks(layout: Layout) -> Layout:
    """Halves the largest dimension of a layout, so that it keeps as many kinds of parallelism as it can."""
    sizes = {name: getattr(layout, name) for name in ("pipeline", "tensor", "context", "data")}
    largest = max(sizes, key=sizes.__getitem__)
    sizes[largest] = divisors(sizes[largest])[-2]
    ranks, (pipeline, tensor, context, data) = math.prod(sizes.values()), sizes.values()
    spans_nodes = layout.node < layout.ranks and ranks > 1
    return Layout(
        ranks,
        math.gcd(layout.node, divisors(ranks)[-2]) if spans_nodes else ranks,
        pipeline=pipeline,
        virtual=layout.virtual if pipeline > 1 else 1,
        tensor=tensor,
        context=context,
        expert=math.gcd(layout.expert, ranks // pipeline),
        shard=math.gcd(layout.shard, data * context),
    )
