"""Settings that Tigon acts on in general, but that do nothing in this particular run."""

from tigon.config.keys.objective import DpoKeys, GrpoKeys, ReferenceKeys, RewardKeys
from tigon.config.keys.output import HubKeys
from tigon.config.schema import TrainConfig

_VISION_KEYS = (
    "freeze_vision_tower",
    "freeze_multi_modal_projector",
    "vision_lr",
    "merger_lr",
    "image_min_pixels",
    "image_max_pixels",
    "video_min_pixels",
    "video_max_pixels",
    "video_fps",
    "video_maxlen",
    "box_format",
    "image_options",
    "video_options",
    "deepstack_is_projector",
    "media_dir",
)
_LORA_KEYS = (
    "lora_target",
    "lora_rank",
    "lora_alpha",
    "lora_dropout",
    "use_rslora",
    "use_dora",
    "loraplus_lr_ratio",
    "additional_target",
)
_PREFERENCE_KEYS = tuple(DpoKeys.model_fields)
_GENERATION_KEYS = (
    *("max_new_tokens", "repetition_penalty", "rollout_batch_size", "do_sample"),
    *RewardKeys.model_fields,
)
_HUB_KEYS = tuple(key for key in HubKeys.model_fields if key != "push_to_hub")
_REFERENCE_KEYS = tuple(ReferenceKeys.model_fields)
_SAMPLING_KEYS = ("temperature", "top_p", "top_k")
_GRPO_KEYS = tuple(GrpoKeys.model_fields)
_CHAT_KEYS = (
    "default_system",
    "tool_format",
    "enable_thinking",
    "preserve_thinking",
    "mask_history",
    "train_on_prompt",
    "ignore_empty_think",
    "overlong_samples",
)
_CROSS_ENTROPY_ONLY_KEYS = (
    "packing",
    "neat_packing",
    "train_on_prompt",
    "lora_dropout",
    "label_smoothing_factor",
    "use_dft_loss",
)
_REAL_DATA_KEYS = (
    *_CHAT_KEYS,
    "template",
    "add_tokens",
    "add_special_tokens",
    "resize_vocab",
    "image_min_pixels",
    *(key for key in _VISION_KEYS if key.startswith(("video", "media"))),
)
_FREEZE_KEYS = ("freeze_trainable_layers", "freeze_trainable_modules", "freeze_extra_modules")


def find_unused_settings(
    config: TrainConfig, *, multimodal: bool, has_experts: bool, on_gpu: bool
) -> dict[str, str]:
    """Returns the keys that the user set but that this run does not use, each with the reason."""
    rules = (
        (not multimodal, _VISION_KEYS, "the model reads only text"),
        (not has_experts, ("moe_aux_loss_coef", "replay_routing"), "the model has no experts"),
        (config.is_mock, _REAL_DATA_KEYS, "dataset is mock"),
        (config.freeze_vision_tower, ("vision_lr",), "freeze_vision_tower is true"),
        (config.freeze_multi_modal_projector, ("merger_lr",), "freeze_multi_modal_projector is true"),
        (config.max_steps > 0, ("num_train_epochs",), "max_steps is set"),
        (config.disable_shuffling, ("data_seed",), "disable_shuffling is true"),
        (config.finetuning_type != "lora", _LORA_KEYS, f"finetuning_type is {config.finetuning_type}"),
        (config.finetuning_type != "freeze", _FREEZE_KEYS, f"finetuning_type is {config.finetuning_type}"),
        (
            bool(config.adapter_name_or_path),
            [key for key in _LORA_KEYS if key != "loraplus_lr_ratio"],
            "the adapter has its own settings",
        ),
        (config.stage != "dpo", _PREFERENCE_KEYS, f"stage is {config.stage}"),
        (config.stage in ("sft", "pt"), _REFERENCE_KEYS, f"stage is {config.stage}"),
        (config.stage in ("dpo", "grpo"), _CROSS_ENTROPY_ONLY_KEYS, f"stage is {config.stage}"),
        (config.stage != "grpo", _GRPO_KEYS, f"stage is {config.stage}"),
        (config.stage == "grpo", ("mask_history", "per_device_eval_batch_size"), "stage is grpo"),
        (config.stage == "grpo" and not config.kl_loss_coef, _REFERENCE_KEYS, "kl_loss_coef is 0"),
        (
            config.rollout_is in (None, "none"),
            ("rollout_is_threshold", "rollout_is_batch_normalize"),
            "rollout_is is not set",
        ),
        (
            not config.evaluates,
            ("predict_with_generate", "do_sample"),
            "do_eval is false",
        ),
        (not config.generates, _GENERATION_KEYS + _SAMPLING_KEYS, "predict_with_generate is false"),
        (
            not any(".py" in name for name in config.reward_function),
            ("reward_kwargs", "reward_timeout", "reward_workers"),
            "no reward_function is a file",
        ),
        (config.stage != "grpo" and not config.do_sample, _SAMPLING_KEYS, "do_sample is false"),
        (config.stage == "pt", _CHAT_KEYS, "stage is pt"),
        (config.pref_loss != "sigmoid", ("dpo_label_smoothing",), f"pref_loss is {config.pref_loss}"),
        (config.pref_loss != "simpo", ("simpo_gamma",), f"pref_loss is {config.pref_loss}"),
        (config.pref_loss in ("orpo", "simpo"), _REFERENCE_KEYS, f"pref_loss is {config.pref_loss}"),
        (config.use_dft_loss, ("label_smoothing_factor",), "use_dft_loss is true"),
        (config.mix_strategy == "concat", ("interleave_probs",), "mix_strategy is concat"),
        (config.reads_cache, ("val_size", "eval_dataset"), "the cache in tokenized_path has its own splits"),
        (not (config.val_size or config.eval_dataset), ("allow_eval_overlap",), "nothing is held out"),
        (not config.early_stopping_patience, ("early_stopping_threshold",), "the run never stops early"),
        (not config.push_to_hub, _HUB_KEYS, "push_to_hub is false"),
        (
            config.streaming or config.mix_strategy != "concat",
            ("row_order",),
            "the rows are not concatenated",
        ),
        (not config.streaming, ("buffer_size",), "streaming is false"),
        (config.recompute != "auto", ("gradient_checkpointing",), f"recompute is {config.recompute}"),
        (on_gpu, ("gradient_checkpointing",), "recompute is auto, which recomputes only what does not fit"),
        (not on_gpu and config.offload not in ("auto", "none"), ("offload",), "training runs on the CPU"),
        (config.warmup_steps > 0, ("warmup_ratio",), "warmup_steps is set"),
        (
            config.lr_scheduler_type == "constant",
            ("warmup_ratio", "warmup_steps", "lr_scheduler_kwargs"),
            "lr_scheduler_type is constant; constant_with_warmup warms up",
        ),
    )
    unused: dict[str, str] = {}
    for applies, keys, reason in rules:
        for key in keys:
            if applies and key in config.model_fields_set and getattr(config, key) is not None:
                unused.setdefault(key, reason)
    implied = config.translation.implied_keys if config.translation else ()
    return {key: reason for key, reason in unused.items() if key not in implied}
