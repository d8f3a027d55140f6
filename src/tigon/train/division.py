"""A config's layout for a job's ranks, and the step that each of them runs."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

from tigon.data.windows import Unit
from tigon.errors import SharedError, TigonError
from tigon.models.adapters import is_lora
from tigon.models.families import injected_layers
from tigon.models.patcher import accelerate
from tigon.parallel.layout import KEYS, Layout, Subject, choose_layout
from tigon.parallel.team import Team
from tigon.train.config import TrainConfig
from tigon.train.loading import new_model
from tigon.train.lora import add_adapters
from tigon.train.output_folder import read_state
from tigon.train.settings import LastLayers, Lora, StepSettings
from tigon.train.throughput import Counts, FlopCounter

STEP_UNITS = "per_device_train_batch_size x gradient_accumulation_steps x data-parallel ranks"
# A weight, and if it trains, its gradient, two moments and any master.
_BYTES = {"fp32": (4, 16), "bf16": (2, 16), "pure_bf16": (2, 8)}
_META = torch.device("meta")


def layout_for(
    config: TrainConfig,
    model_config: PreTrainedConfig,
    team: Team,
    device: torch.device,
    reference: PreTrainedConfig | None = None,
    method: Lora | LastLayers | None = None,
) -> Layout:
    sizes = {name: getattr(config, key) for name, key in KEYS.items()}
    stages = tuple(None if count == "auto" else count for count in config.pipeline_layers)
    asked = Layout(
        team.size,
        team.node,
        **{name: size for name, size in sizes.items() if size != "auto"},
        stage_layers=stages,
    )
    # The CPU's memory is not planned, so there the layout that needs least is chosen.
    memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    nodes, memories = zip(*team.gather((team.node, memory)), strict=True)
    if len(set(nodes)) > 1:
        raise SharedError(
            f"The nodes run from {min(nodes)} to {max(nodes)} processes. Start as many on each."
        )
    if asked.pipeline > 1 and device.type == "cuda" and config.ddp_backend == "gloo":
        raise SharedError(
            "ddp_backend: gloo cannot pass GPU tensors between stages. Remove it, or the pipeline."
        )
    open_sizes = [name for name, size in sizes.items() if size == "auto"]
    try:
        subject = subject_of(config, model_config, weighs=team.size > 1, reference=reference)
        if team.size > 1 and isinstance(lora := method or config.method, Lora):
            subject = _adapted(subject, config, model_config, lora)
        return choose_layout(asked, open_sizes, subject, min(memories))
    except TigonError as error:
        raise SharedError(*error.args) from None


def step_size(config: TrainConfig, layout: Layout, resumed: Path | None) -> tuple[int, int]:
    """A micro-batch's units and a rank's micro-batches. A run resumed on other ranks keeps its steps."""
    asked = config.per_device_train_batch_size, config.gradient_accumulation_steps
    state = read_state(resumed) if resumed else {}
    units, before = state.get("data", {}).get(STEP_UNITS), state.get("settings", {})
    if (before.get("per_device_train_batch_size"), before.get("gradient_accumulation_steps")) != asked:
        return asked
    if not isinstance(units, int) or units % layout.data:
        return asked
    size = math.gcd(asked[0], units // layout.data)
    return size, units // layout.data // size


def describe(layout: Layout, config: TrainConfig, layers: int, accumulation: int) -> Iterator[str]:
    nodes = layout.ranks // layout.node
    where = f" on {nodes} nodes" if nodes > 1 else ""
    yield f"{layout.ranks} processes{where}, {layout.data} micro-batches at a time"
    meanings = {
        "expert": "tokens go to the ranks that hold their experts",
        "shard": "that many ranks divide the weights and the optimizer's state",
        "context": "that many ranks divide each micro-batch's tokens",
        "tensor": "that many ranks divide each projection",
        "pipeline": f"stages of {', '.join(str(len(stage)) for stage in layout.stages(layers))} layers",
    }
    for name, meaning in meanings.items():
        if (size := getattr(layout, name)) > 1:
            yield f"{KEYS[name]}: {size}{' (auto)' * (getattr(config, KEYS[name]) == 'auto')}: {meaning}"
    if layout.replicas > 1:
        yield f"{layout.replicas} replicas add up their gradients once a step"
    if layout.pipeline > 1:
        waits = layout.pipeline - 1
        turns = max(layout.pipeline, accumulation) * layout.virtual
        used = accumulation * layout.virtual / (turns + waits)
        yield f"stages are predicted to idle {1 - used:.0%} of a step; more accumulation lowers that"


def unit_cost(count_flops: FlopCounter, patches_per_token: int) -> Callable[[Unit], float]:
    def cost(unit: Unit) -> float:
        examples = [example for entry in unit for example in entry.item]
        frames = [tokens * patches_per_token for example in examples for tokens in example.frames]
        return count_flops(Counts(sum(e.labelled for e in examples), [len(e.ids) for e in examples], frames))

    return cost


def subject_of(
    config: TrainConfig,
    model_config: PreTrainedConfig,
    *,
    weighs: bool,
    reference: PreTrainedConfig | None = None,
) -> Subject:
    text: Any = model_config.get_text_config()
    frozen, trained = _BYTES[config.step_precision]
    share = {"full": 1.0, "lora": 0.0, "freeze": abs(config.freeze_trainable_layers) / text.num_hidden_layers}
    each = frozen + (trained - frozen) * min(1.0, share[config.finetuning_type]) * (
        not config.freeze_language_model
    )
    adapts = config.finetuning_type == "lora"
    if config.preference and config.preference.needs_reference and not (reference or adapts):
        each += frozen
    subject = _plain_subject(model_config, config.model_name_or_path, each * weighs)
    if reference:
        subject = replace(
            subject, reference=_plain_subject(reference, str(config.ref_model), frozen * weighs)
        )
    return subject


def _adapted(subject: Subject, config: TrainConfig, model_config: PreTrainedConfig, lora: Lora) -> Subject:
    """Tries the adapters on a model without weights, since only PEFT knows which layers they become."""
    model: Any = new_model(model_config, Path(config.model_name_or_path), _META, torch.float32)
    settings = StepSettings(
        freeze_vision_tower=config.freeze_vision_tower,
        freeze_multi_modal_projector=config.freeze_multi_modal_projector,
        freeze_language_model=config.freeze_language_model,
    )
    with warnings.catch_warnings(action="ignore"):  # The real ones will give any warning that matters.
        add_adapters(model, lora, settings)
    for name, reason in accelerate(model).skipped.items():
        return replace(subject, unshardable=f"its adapter leaves {name} unfused ({reason})")
    return replace(subject, unsplittable="its lm_head is adapted") if is_lora(model.lm_head) else subject


def _plain_subject(model_config: PreTrainedConfig, name: str, bytes_each: float) -> Subject:
    text: Any = model_config.get_text_config()
    sizes = {}
    if bytes_each:
        model = new_model(model_config, Path(name), _META, torch.float32)
        sizes = {name: parameter.numel() for name, parameter in model.named_parameters()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    has_biases = getattr(text, "attention_bias", False) or getattr(text, "mlp_bias", False)
    return Subject(
        text.num_hidden_layers,
        text.num_attention_heads,
        text.num_key_value_heads,
        getattr(text, "num_experts", 0),
        int(bytes_each * experts),
        int(bytes_each * (sum(sizes.values()) - experts)),
        unsplittable="its projections have biases" if has_biases else None,
        width=text.hidden_size,
        injections=injected_layers(model_config),
        recurrent_heads=getattr(text, "linear_num_key_heads", 0),
    )
