"""The checks that involve more than one config key."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from tigon.config.mock_data import MOCK, own_mock
from tigon.config.secrets import holds_hidden

if TYPE_CHECKING:
    from tigon.config.schema import TrainConfig


def contradictions(config: "TrainConfig") -> Iterator[str]:
    """Yields a message, with its fix, for each combination of keys that cannot work."""
    if not config.dataset and not config.reads_cache:
        yield "dataset is missing. Set it to names from dataset_info.json, or to paths of files"
    for kind in ("image", "video"):
        if (least := getattr(config, f"{kind}_min_pixels")) > (most := getattr(config, f"{kind}_max_pixels")):
            yield f"{kind}_min_pixels ({least}) is above {kind}_max_pixels ({most}). Change one of them"
    if config.precision == "fp32" and (config.bf16 or config.pure_bf16):
        switch = "pure_bf16" if config.pure_bf16 else "bf16"
        yield f"precision: fp32 contradicts {switch}: true. Remove one of them"
    if config.fp8 and config.precision in ("fp32", "bf16"):
        yield f"precision: {config.precision} contradicts fp8: true. Remove one of them"
    if config.finetuning_type == "freeze" and not config.freeze_trainable_layers:
        yield "freeze_trainable_layers is 0. Use n for the last n layers, or -n for the first"
    for key in ("warmup_steps", "logging_steps", "save_steps", "eval_steps", "val_size"):
        if (steps := getattr(config, key) or 0) > 1 and steps % 1:
            yield f"{key}: {steps} must be a whole number, or a share below 1"
    if config.adapter_name_or_path and config.finetuning_type != "lora":
        yield "adapter_name_or_path needs finetuning_type: lora. Merge it in with tigon export"
    if config.quantization_bit and (config.finetuning_type != "lora" or config.use_dora):
        yield "quantization_bit is for frozen weights. Set finetuning_type: lora, without DoRA"
    if config.train_from_scratch and config.finetuning_type != "full":
        yield "train_from_scratch needs finetuning_type: full"
    if config.val_size and config.eval_dataset:
        yield "val_size and eval_dataset both give data to evaluate on. Remove one of them"
    if config.interleave_probs and len(config.interleave_probs) != len(config.dataset):
        yield f"interleave_probs has {len(config.interleave_probs)} values for {len(config.dataset)} datasets"
    if config.pipeline_layers.count("auto") > 1:
        yield "pipeline_layers takes auto once, for all the stages that are not given, as in 10,auto,12"
    if config.pipeline_parallel_size not in ("auto", 1) and config.offload in ("activations", "all"):
        yield f"offload: {config.offload} does not work in a pipeline. Use optimizer, and recompute"
    if config.streaming and config.max_steps <= 0:
        yield "streaming cannot know the length of an epoch. Set max_steps"
    if config.streaming and 0 < config.val_size < 1:
        yield "streaming cannot hold out a share. Give val_size as a number of rows"
    if config.streaming and config.tokenized_path:
        yield "tokenized_path stores all the data, which streaming avoids. Remove one of them"
    yield from _mock_contradictions(config)
    yield from _generation_contradictions(config)
    yield from _grpo_contradictions(config) if config.stage == "grpo" else ()


def _generation_contradictions(config: "TrainConfig") -> Iterator[str]:
    if config.reward_weights and len(config.reward_weights) != len(config.reward_function):
        yield f"reward_weights needs a value for each of the {len(config.reward_function)} rewards"
    if len(set(config.reward_function)) < len(config.reward_function):
        yield "reward_function names a reward twice. Use reward_weights"
    if not config.generates:
        return
    cause = "stage: grpo" if config.stage == "grpo" else "predict_with_generate"
    if holds_hidden(config.reward_kwargs):
        yield "reward_kwargs comes from a saved config, which hides its text. Give its values again"
    if config.stage in ("pt", "dpo"):
        yield f"predict_with_generate needs stage sft, not {config.stage}. Use tigon generate"
    for key in ("pipeline_parallel_size", "tensor_parallel_size"):
        if getattr(config, key) not in ("auto", 1):
            yield f"{cause} decodes on whole layers, so {key} must be 1. The other sizes are free"
    if config.tokenized_path:
        yield f"{cause} needs the rows' answers, which tokenized_path does not store. Remove it"
    if config.is_mock:
        yield f"{cause} needs real prompts, and dataset is {MOCK}"
    if config.stage == "sft" and not (config.eval_dataset or config.val_size):
        yield "predict_with_generate needs data to evaluate on. Set eval_dataset or val_size"


def _grpo_contradictions(config: "TrainConfig") -> Iterator[str]:
    if not config.reward_function:
        yield (
            "stage: grpo needs reward_function. Use exact_match, boxed_math, format, cer, rouge, box_iou or "
            "file.py:name"
        )
    if config.num_generations < 2:
        yield "num_generations is 1, but a prompt's completions are compared. Use 2 or more"
    if config.temperature < 1e-3:
        yield f"temperature is {config.temperature:g}, so a prompt's completions would be alike. Raise it"
    if config.repetition_penalty != 1:
        yield "repetition_penalty would make GRPO's rollouts differ from the policy that it trains. Remove it"
    if (bounds := config.rollout_ratio_bounds) and not (len(bounds) == 2 and bounds[0] < 1 < bounds[1]):
        yield "rollout_ratio_bounds must be one number below 1 and one above, as in 0.6,1.6"


def _mock_contradictions(config: "TrainConfig") -> Iterator[str]:
    if config.force_router_balance and not config.is_mock:
        own = config.dataset == (MOCK,) and own_mock(config.dataset_dir)
        taken = f", which here names your own data in {own}. Rename that" if own else ""
        yield f"force_router_balance is for benchmarks only, so it needs dataset: {MOCK}{taken}"
    names = (*config.dataset, *(config.eval_dataset or ()))
    if MOCK in names and len(names) > 1 and not own_mock(config.dataset_dir):
        yield f"{MOCK} does not mix with other data or with eval_dataset. val_size holds some of it out"
    for key in ("streaming", "tokenized_path") if config.is_mock else ():
        if getattr(config, key):
            yield f"dataset: {MOCK} is made as it is needed, so {key} does not apply. Remove it"
    if config.is_mock and config.stage == "dpo":
        yield f"dataset: {MOCK} has no pairs. Set stage to pt or sft"
