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


def idle_settings(config: TrainConfig, *, multimodal: bool, has_experts: bool) -> dict[str, str]:
    """For each key that the user set in vain, the reason."""
    rules = (
        (not multimodal, _VISION_KEYS, "the model reads only text"),
        (not has_experts, ("moe_aux_loss_coef",), "the model has no experts"),
        (config.freeze_vision_tower, ("vision_lr",), "freeze_vision_tower is true"),
        (config.freeze_multi_modal_projector, ("merger_lr",), "freeze_multi_modal_projector is true"),
        (config.max_steps > 0, ("num_train_epochs",), "max_steps is set"),
        (config.disable_shuffling, ("data_seed",), "disable_shuffling is true"),
        (config.recompute == "none", ("gradient_checkpointing",), "recompute is none"),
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
