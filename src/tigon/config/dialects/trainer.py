"""The arguments of transformers' Trainer, in releases 4.57 and 5, which every other dialect builds on."""

from typing import Literal

from tigon.config.dialects.rules import (
    FEATURE_IS_OFF,
    ON,
    ONE,
    Dialect,
    Settings,
    Unsupported,
    no_effect,
    renamed,
    unsupported,
)

# The reasons and features that the other dialects share.
OWN_SHARDING = "data_shard_size and expert_parallel_size shard the model, and auto picks them by what fits"
OWN_KERNELS = "Tigon's own kernels always run"
OWN_RECOMPUTE = "the key recompute decides what is recomputed"
OWN_LOADER = "the loader sizes its own work"
OWN_MEMORY = "Tigon plans its own memory"
OWN_PROGRESS = "Tigon prints its own progress and summary"
OWN_DECODER = "completions come from Tigon's own decoder"
NO_PADDING = "batches have no padding to save"
NO_CACHE = "only tokenized_path caches tokens"
SAFETENSORS = "weights are always saved as safetensors"
BF16_SCALES = "quantised weights keep their scales in bf16, which costs a quarter of a bit"
OTHER_STAGE = "it belongs to a stage that Tigon does not run"
ONLY_NF4 = Unsupported("a 4-bit format other than NF4", ("nf4",))
ONLY_BLOCKWISE = Unsupported("a method other than blockwise rounding", ("bnb", "bitsandbytes"))
NO_BEAMS = Unsupported("beam search", ONE)
NO_ROPE_SCALING = Unsupported("changing RoPE here", advice="Set it in the model's config.json")
NO_REVISION = Unsupported("choosing a revision", ("main", "master"), "Download it and give its folder")
TOKEN_MEAN = Unsupported("a mean of each rank's or micro-batch's mean loss", ON)
# Ignoring `swanlab_mode: local` would upload the run.
SWANLAB_SETUP = Unsupported(
    "setting up SwanLab here",
    advice="Set SwanLab's environment variables, such as SWANLAB_PROJECT and SWANLAB_MODE, instead",
    matters=lambda settings: "swanlab" in str(settings.get("report_to")),
)


def _sampler(
    train_sampling_strategy: Literal["random", "sequential", "group_by_length"] = "random",
) -> Settings:
    """`sequential` sets `disable_shuffling`. The others shuffle."""
    return {"disable_shuffling": True} if train_sampling_strategy == "sequential" else {}


TRAINER = Dialect(
    "Trainer",
    renamed(
        evaluation_strategy="eval_strategy",
        no_cuda="use_cpu",
        per_gpu_train_batch_size="per_device_train_batch_size",
        per_gpu_eval_batch_size="per_device_eval_batch_size",
    )
    | no_effect(
        {
            OWN_SHARDING: "deepspeed fsdp fsdp_config fsdp_transformer_layer_cls_to_wrap fsdp_min_num_params",
            "a run that is stuck ends after stall_timeout": "ddp_timeout",
            "every rank always reduces every gradient": "ddp_find_unused_parameters ddp_bucket_cap_mb "
            "ddp_broadcast_buffers ddp_static_graph",
            "the environment variable LOCAL_RANK sets it": "local_rank",
            OWN_KERNELS: "use_liger_kernel liger_kernel_config torch_compile torch_compile_backend "
            "torch_compile_mode torchdynamo jit_mode_eval use_ipex tf32 half_precision_backend",
            OWN_RECOMPUTE: "gradient_checkpointing_kwargs",
            NO_PADDING: "group_by_length length_column_name sortish_sampler",
            OWN_LOADER: "dataloader_pin_memory dataloader_prefetch_factor dataloader_persistent_workers "
            "dataloader_multiprocessing_context dataloader_in_order remove_unused_columns",
            "the chat template decides which tokens carry loss": "label_names",
            SAFETENSORS: "save_safetensors",
            "tokens are always counted": "include_num_input_tokens_seen",
            "steps are logged at logging_steps": "logging_first_step",
            OWN_MEMORY: "torch_empty_cache_steps auto_find_batch_size use_cache skip_memory_metrics",
            "evaluation keeps no logits": "eval_accumulation_steps eval_do_concat_batches "
            "eval_use_gather_object batch_eval_metrics prediction_loss_only use_legacy_prediction_loop",
            "evaluation runs in the precision of training": "bf16_full_eval",
            OWN_PROGRESS: "log_level log_level_replica log_on_each_node disable_tqdm logging_nan_inf_filter "
            "include_tokens_per_second",
            "a signal always saves a checkpoint": "enable_jit_checkpoint",
            "only the final model is uploaded": "hub_strategy hub_always_push",
            FEATURE_IS_OFF: "fp16_opt_level fp16_backend ray_scope tpu_metrics_debug",
        }
    )
    | unsupported(
        {
            Unsupported("a run without training", ON, "Set it to true, or use tigon generate"): "do_train",
            Unsupported(
                "a separate prediction pass",
                advice="Set do_eval and predict_with_generate, or use tigon generate",
            ): "do_predict",
            NO_BEAMS: "generation_num_beams",
            Unsupported("fp16 training", advice="Remove the key and set bf16: true"): "fp16",
            Unsupported("an optimizer other than AdamW", ("adamw_torch", "adamw_torch_fused")): "optim",
            "another optimizer": "optim_args optim_target_modules adafactor",
            Unsupported("choosing the download folder here", advice="Set HF_HUB_CACHE instead"): "cache_dir",
            "dropping an epoch's last batch": "dataloader_drop_last",
            "NEFTune": "neftune_noise_alpha",
            Unsupported("logging other than by steps", ("steps",)): "logging_strategy",
            TOKEN_MEAN: "average_tokens_across_devices",
            "configuring Accelerate": "accelerator_config parallelism_config",
            "another kind of device": "use_mps_device tpu_num_cores mp_parameters",
            Unsupported("a model with a memory of earlier batches", ("-1",)): "past_index",
            "delaying the first evaluation": "eval_delay",
            "evaluation in fp16": "fp16_full_eval",
            "passing inputs to Trainer's metrics": "include_for_metrics include_inputs_for_metrics",
            Unsupported(
                "this way of setting up generation", advice="Set max_new_tokens, temperature and top_p"
            ): "generation_config generation_max_length",
            "Trainer's debugging options": "debug",
            "saving on each node": "save_on_each_node",
            "resuming without the data's position": "ignore_data_skip",
            "restoring callbacks": "restore_callback_states_from_checkpoint",
            Unsupported(
                "setting up Trackio here", ("huggingface",), "Set Trackio's environment variables instead"
            ): "project trackio_space_id trackio_bucket_id trackio_static_space_id",
            Unsupported(
                "this way of naming an upload", advice="Set hub_model_id and hub_token"
            ): "push_to_hub_model_id push_to_hub_organization push_to_hub_token",
        }
    ),
    (_sampler,),
)
