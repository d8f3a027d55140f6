"""The arguments of 2U1's Qwen-VL-Series-Finetune, whose scripts for SFT, DPO and GRPO share one dialect."""

from typing import Literal

from tigon.config.dialects import trainer
from tigon.config.dialects.qwen_vl_utils import MAX_FRAMES, MIN_FRAMES, image_settings, video_settings
from tigon.config.dialects.rules import (
    FEATURE_IS_OFF,
    LONGEST_CONTEXT,
    ON,
    Dialect,
    Settings,
    Unsupported,
    no_effect,
    renamed,
    unsupported,
)
from tigon.config.dialects.trainer import TRAINER
from tigon.config.dialects.trl import TRL, grpo_loss, prompts_in
from tigon.config.keys.types import Count, Names

_TRL_DEFAULTS: Settings = {"learning_rate": 1e-6, "logging_steps": 10}

# A merger that is copied by its parts stays fused, and so the model can still be sharded.
_MERGERS = "merger.norm,merger.linear_fc1,merger.linear_fc2,deepstack_merger_list"


def _method(
    lora_enable: bool = False,
    vision_lora: bool = False,
    lora_namespan_exclude: Names = (),
    freeze_llm: bool = False,
    freeze_vision_tower: bool = False,
    freeze_merger: bool = False,
    unfreeze_topk_llm: int = 0,
) -> Settings:
    """Chooses what trains. With `lora_enable`, the language model gets adapters, and so does the tower under
    `vision_lora`. A tower or merger that is not frozen trains in full beside them. `unfreeze_topk_llm` sets
    `freeze_trainable_layers`, and needs a frozen tower."""
    if vision_lora and not (lora_enable and freeze_vision_tower):
        raise ValueError("vision_lora needs lora_enable and freeze_vision_tower. Set both to true")
    frozen: Settings = {
        "freeze_vision_tower": freeze_vision_tower,
        "freeze_multi_modal_projector": freeze_merger,
    }
    if not lora_enable and not (freeze_llm and unfreeze_topk_llm):
        return {"finetuning_type": "full", "freeze_language_model": freeze_llm, **frozen}
    if not lora_enable:
        if not freeze_vision_tower:
            raise ValueError("unfreeze_topk_llm with a tower that trains is not supported yet. Freeze it")
        return {"finetuning_type": "freeze", "freeze_trainable_layers": unfreeze_topk_llm, **frozen}

    if "embed_tokens" not in lora_namespan_exclude:
        raise ValueError(
            "an adapter on the embedding is not supported yet. Add embed_tokens to lora_namespan_exclude"
        )
    if others := set(lora_namespan_exclude) - {"embed_tokens", "lm_head", "visual", "merger"}:
        raise ValueError(
            f"lora_namespan_exclude: leaving out {', '.join(sorted(others))} is not supported yet. Remove "
            "that, and list the projections to adapt in lora_target"
        )
    adapts_tower = vision_lora and "visual" not in lora_namespan_exclude
    adapts_merger = adapts_tower and "merger" not in lora_namespan_exclude
    # There, an unfrozen tower takes the mergers with it, whatever freeze_merger says.
    whole = "visual" if not freeze_vision_tower else None if freeze_merger else _MERGERS
    return {
        "finetuning_type": "lora",
        "lora_target": "all" if "lm_head" in lora_namespan_exclude else "all,lm_head",
        "freeze_vision_tower": freeze_vision_tower and not adapts_tower,
        "freeze_multi_modal_projector": not (whole or adapts_merger),
        **({"additional_target": whole} if whole else {}),
    }


def _objective(
    stage: str | None = None,
    dpo_loss: str | None = None,
    beta: float | None = None,
    num_generations: Count | None = None,
    max_completion_length: Count | None = None,
    loss_type: str | None = None,
    epsilon: float = 0.2,
    epsilon_high: float | None = None,
) -> Settings:
    """Stands in for the script's name, unless `stage` is given. `dpo_loss` or `beta` means DPO, and
    `num_generations` or `max_completion_length` means GRPO, for which you must also set `reward_function`."""
    if stage is None and not dpo_loss and (num_generations or max_completion_length):
        stage = "grpo"
    if stage == "grpo":
        loss = grpo_loss(loss_type or "dapo", 0.04 if beta is None else beta, epsilon, epsilon_high)
        sampling = {"temperature": 0.9, "top_k": 50, "max_new_tokens": max_completion_length or 256}
        return loss | sampling | {"clip_ratio_c": None} | _TRL_DEFAULTS
    if stage == "dpo" or (stage is None and (dpo_loss or beta)):
        return {"stage": "dpo", "pref_loss": dpo_loss or "sigmoid", "pref_beta": beta or 0.1} | _TRL_DEFAULTS
    if loss_type:
        raise ValueError(f"loss_type: {loss_type}: classification is not supported yet")
    return {}


def _rollout_batch(
    stage: str | None = None,
    dpo_loss: str | None = None,
    num_generations: Count | None = None,
    max_completion_length: Count | None = None,
    per_device_train_batch_size: Count = 8,
    gradient_accumulation_steps: Count = 1,
    global_batch_size: Count | None = None,
) -> Settings:
    """Under GRPO, a batch of completions becomes a batch of prompts."""
    is_grpo = _objective(stage, dpo_loss, None, num_generations, max_completion_length).get("stage") == "grpo"
    if not is_grpo or global_batch_size:
        return {}
    prompts = prompts_in(per_device_train_batch_size * gradient_accumulation_steps, num_generations or 8)
    return {"per_device_train_batch_size": prompts, "gradient_accumulation_steps": 1}


def _bits(bits: Literal["4", "8", "16", 4, 8, 16] = 16) -> Settings:
    """4 and 8 set `quantization_bit`."""
    return {} if int(bits) == 16 else {"quantization_bit": int(bits)}


def _media_folder(image_folder: str | None = None, eval_image_folder: str | None = None) -> Settings:
    """Sets `media_dir`. The two must be the same."""
    if image_folder and eval_image_folder not in (None, image_folder):
        raise ValueError(
            "eval_image_folder: a second media folder is not supported yet. Remove the key, and put "
            "eval_path's file in that folder"
        )
    return {"media_dir": folder} if (folder := image_folder or eval_image_folder) else {}


def _images(
    image_min_pixels: Count = 3136,
    image_max_pixels: Count = 12845056,
    image_resized_width: Count | None = None,
    image_resized_height: Count | None = None,
) -> Settings:
    """Images are resized by the rule of qwen-vl-utils, through `image_options`."""
    size = {"resized_width": image_resized_width, "resized_height": image_resized_height}
    return image_settings(image_min_pixels, image_max_pixels, **size)


def _videos(
    video_min_pixels: Count = 100352,
    video_max_pixels: Count = 602112,
    video_resized_width: Count | None = None,
    video_resized_height: Count | None = None,
    nframes: Count | None = None,
) -> Settings:
    """Videos are sampled and resized by the rule of qwen-vl-utils, through `video_options`."""
    size = {"resized_width": video_resized_width, "resized_height": video_resized_height}
    frames = {"nframes": nframes} if nframes else {"min_frames": MIN_FRAMES}
    return video_settings(video_min_pixels, video_max_pixels, **size, **frames)


QWEN_VL_SERIES = Dialect(
    "Qwen-VL-Series-Finetune",
    {**TRAINER.rules, **TRL.rules}
    | renamed(
        model_id="model_name_or_path",
        data_path="dataset",
        eval_path="eval_dataset",
        fps="video_fps",
        enable_reasoning="enable_thinking",
        generation_max_new_tokens="max_new_tokens",
    )
    | no_effect(
        {
            trainer.OWN_KERNELS: "disable_flash_attn2 use_liger use_liger_loss base_model_attribute_name",
            trainer.OWN_LOADER: "lazy_preprocess",
            trainer.BF16_SCALES: "double_quant",
            trainer.NO_PADDING: "pad_token padding_value label_pad_token_id",
            trainer.OWN_MEMORY: "precompute_ref_log_probs precompute_ref_batch_size",
            trainer.OWN_DECODER: "use_transformers_paged cache_implementation vllm_model_impl "
            "vllm_enable_sleep_mode vllm_importance_sampling_correction vllm_importance_sampling_cap",
            trainer.OWN_PROGRESS: "num_completions_to_print",
            "only cutoff_len cuts a sample": "max_seq_length max_length max_prompt_length truncation_mode",
            "DPO and GRPO never use dropout": "disable_dropout",
            "Qwen-VL-Series-Finetune does not read it either": "lora_weight_path",
            FEATURE_IS_OFF: "f_alpha_divergence_coef",
        }
    )
    | unsupported(
        {
            trainer.ONLY_NF4: "quant_type",
            "training biases beside adapters": "lora_bias",
            Unsupported(
                "adapting the last modules by count", ("-1", "0"), "List them in lora_target"
            ): "num_lora_modules",
            "training only the tower's last blocks": "unfreeze_topk_vision",
            Unsupported("classification", ()): "num_labels head_lr mlp_head_dim mlp_head_dropout focal_alpha "
            "focal_gamma class_balanced_beta",
            "passing options straight to transformers": "model_init_kwargs ref_model_init_kwargs "
            "generation_kwargs chat_template_kwargs",
            Unsupported(
                "choosing the reference this way", advice="Set ref_model or ref_model_adapters"
            ): "model_adapter_name ref_adapter_name force_use_ref_model",
            "weighted preference optimisation": "use_weighting",
            "generating during DPO's evaluation": "generate_during_eval",
            Unsupported("tools in the config", advice="Give them in the rows"): "tools",
            "an LM head in fp32": "cast_lm_head_to_fp32",
            "guided decoding": "vllm_guided_decoding_regex",
            "leaving out truncated completions": "mask_truncated_completions",
            Unsupported("this way of keeping the order", ON, "Set disable_shuffling"): "shuffle_dataset",
        }
    ),
    (
        *TRAINER.conversions,
        *TRL.conversions,
        _method,
        _objective,
        _rollout_batch,
        _bits,
        _media_folder,
        _images,
        _videos,
    ),
    {
        "cutoff_len": LONGEST_CONTEXT,
        "ignore_empty_think": True,
        "deepstack_is_projector": True,
        "lora_rank": 64,
        "lora_alpha": 16,
        "lora_dropout": 0.05,
        "video_maxlen": MAX_FRAMES,
    },
)
