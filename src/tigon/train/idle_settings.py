"""Settings that Tigon acts on in general, but that do nothing in this particular run."""

from tigon.train.config import TrainConfig

_VISION_KEYS = (
    "freeze_vision_tower",
    "freeze_multi_modal_projector",
    "vision_lr",
    "merger_lr",
    "image_min_pixels",
    "image_max_pixels",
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
_FREEZE_KEYS = ("freeze_trainable_layers", "freeze_trainable_modules", "freeze_extra_modules")


def idle_settings(
    config: TrainConfig, *, multimodal: bool, has_experts: bool, on_gpu: bool
) -> dict[str, str]:
    """For each key that the user set in vain, the reason."""
    rules = (
        (not multimodal, _VISION_KEYS, "the model reads only text"),
        (not has_experts, ("moe_aux_loss_coef",), "the model has no experts"),
        (config.freeze_vision_tower, ("vision_lr",), "freeze_vision_tower is true"),
        (config.freeze_multi_modal_projector, ("merger_lr",), "freeze_multi_modal_projector is true"),
        (config.max_steps > 0, ("num_train_epochs",), "max_steps is set"),
        (config.disable_shuffling, ("data_seed",), "disable_shuffling is true"),
        (config.finetuning_type != "lora", _LORA_KEYS, f"finetuning_type is {config.finetuning_type}"),
        (config.finetuning_type != "freeze", _FREEZE_KEYS, f"finetuning_type is {config.finetuning_type}"),
        (config.recompute != "auto", ("gradient_checkpointing",), f"recompute is {config.recompute}"),
        (on_gpu, ("gradient_checkpointing",), "recompute is auto, which repeats only what does not fit"),
        (not on_gpu and config.offload not in ("auto", "none"), ("offload",), "training runs on the CPU"),
        (config.warmup_steps > 0, ("warmup_ratio",), "warmup_steps is set"),
        (
            config.lr_scheduler_type == "constant",
            ("warmup_ratio", "warmup_steps", "lr_scheduler_kwargs"),
            "lr_scheduler_type is constant; constant_with_warmup warms up",
        ),
    )
    idle: dict[str, str] = {}
    for applies, keys, reason in rules:
        for key in keys:
            if applies and key in config.model_fields_set and getattr(config, key) is not None:
                idle.setdefault(key, reason)
    return idle
