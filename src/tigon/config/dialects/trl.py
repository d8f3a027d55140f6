"""The arguments of TRL's DPO and GRPO trainers, which ms-swift and Qwen-VL-Series-Finetune both take over."""

from typing import Literal

from tigon.config.dialects.rules import (
    FEATURE_IS_OFF,
    ONE,
    Dialect,
    Settings,
    Unsupported,
    no_effect,
    renamed,
    unsupported,
)
from tigon.config.dialects.trainer import OWN_DECODER, OWN_MEMORY

_LOSS_AGGREGATIONS = {"grpo": "seq-mean-token-mean", "bnpo": "token-mean", "dapo": "token-mean"}


def grpo_loss(loss_type: str, beta: float, epsilon: float, epsilon_high: float | None) -> Settings:
    if loss_type not in _LOSS_AGGREGATIONS:
        raise ValueError(f"loss_type: {loss_type} is not supported. Use {', '.join(_LOSS_AGGREGATIONS)}")
    return {
        "stage": "grpo",
        "loss_agg_mode": _LOSS_AGGREGATIONS[loss_type],
        "kl_loss_coef": beta,
        "clip_ratio_low": epsilon,
        "clip_ratio_high": epsilon_high or epsilon,
    }


def prompts_in(completions: int, num_generations: int) -> int:
    """TRL sizes a batch in completions, and Tigon in prompts."""
    if completions % num_generations:
        raise ValueError(
            f"a batch of {completions} completions is not a multiple of num_generations ({num_generations}). "
            "Change gradient_accumulation_steps, or set global_batch_size, which counts prompts"
        )
    return completions // num_generations


def _scaling(scale_rewards: Literal["group", "none"] | bool | None = None) -> Settings:
    """`group` is true, and `none` is false."""
    return {} if scale_rewards is None else {"scale_rewards": scale_rewards in ("group", True)}


def _completion_log(log_completions: bool | int | None = None) -> Settings:
    """True logs one group at each logged step, and false none."""
    return {} if log_completions is None else {"log_completions": int(log_completions)}


TRL = Dialect(
    "TRL",
    renamed(
        dataset_num_proc="preprocessing_num_workers",
        label_smoothing="dpo_label_smoothing",
        rpo_alpha="pref_ftx",
        max_completion_length="max_new_tokens",
        delta="clip_ratio_c",
    )
    | no_effect(
        {
            OWN_DECODER: "use_vllm vllm_mode vllm_gpu_memory_utilization vllm_tensor_parallel_size "
            "vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout "
            "ds3_gather_for_generation",
            "batches never have padding": "padding_free",
            OWN_MEMORY: "use_logits_to_keep",
            "completions are logged to completions.jsonl": "wandb_log_unique_prompts",
            FEATURE_IS_OFF: "discopop_tau ref_model_mixup_alpha ref_model_sync_steps",
        }
    )
    | unsupported(
        {
            Unsupported("LD-DPO", ("none", *ONE)): "ld_alpha",
            "a sum of several preference losses": "loss_weights",
            Unsupported("another f-divergence", ("reverse_kl",)): "f_divergence_type",
            "DPO without a reference model": "reference_free",
            "a reference model that follows the policy": "sync_ref_model",
            "min-p sampling": "min_p",
            Unsupported("training only on high-entropy tokens", ONE): "top_entropy_quantile",
            Unsupported(
                "sizing rollouts apart from steps", advice="Set global_batch_size and num_mini_batches"
            ): "generation_batch_size steps_per_generation",
        }
    ),
    (_scaling, _completion_log),
)
