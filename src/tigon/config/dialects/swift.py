"""The arguments of ms-swift 4.6: those of `swift sft`, `swift pt` and `swift rlhf`."""

from tigon.config.dialects import swift_conversions as convert
from tigon.config.dialects import trainer
from tigon.config.dialects.rules import (
    FEATURE_IS_OFF,
    ON,
    Conversion,
    Dialect,
    Settings,
    Unsupported,
    no_effect,
    renamed,
    unsupported,
)
from tigon.config.dialects.trainer import TRAINER
from tigon.config.dialects.trl import TRL

# What each of ms-swift's commands adds to its arguments.
COMMANDS: dict[str, Settings] = {"sft": {}, "pt": {"use_chat_template": False}, "rlhf": {"rlhf_type": "dpo"}}

_TEMPLATES = (
    *("qwen", "qwen2_5", "qwen3", "qwen3_nothinking", "qwen3_thinking", "qwen3_vl", "qwen3_5", "qwen3_8"),
    *("llama3", "llama3_2"),
)

_RENAMED = renamed(
    model="model_name_or_path",
    modules_to_save="additional_target",
    lorap_lr_ratio="loraplus_lr_ratio",
    vit_lr="vision_lr",
    aligner_lr="merger_lr",
    router_aux_loss_coef="moe_aux_loss_coef",
    enable_dft_loss="use_dft_loss",
    quant_bits="quantization_bit",
    shuffle_buffer_size="buffer_size",
    early_stop_interval="early_stopping_patience",
    swanlab_exp_name="run_name",
    rollout_importance_sampling_threshold="rollout_is_threshold",
)

_NO_EFFECT = no_effect(
    {
        "the model's config.json says what it is": "model_type ref_model_type check_model local_repo_path "
        "max_model_len",
        "the run writes into output_dir itself, and resumes there": "add_version create_checkpoint_symlink",
        trainer.OWN_KERNELS: "attn_impl experts_impl tuner_backend use_swift_lora enable_npu_model_patch",
        trainer.OWN_SHARDING: "device_map max_memory zero_hpz_partition_size deepspeed_autotp_size",
        trainer.OWN_RECOMPUTE: "vit_gradient_checkpointing",
        trainer.OWN_MEMORY: "sleep_level offload_optimizer offload_model move_model_batches "
        "PYTORCH_CUDA_ALLOC_CONF",
        trainer.OWN_LOADER: "lazy_tokenize packing_num_proc packing_strategy OMP_NUM_THREADS",
        trainer.NO_PADDING: "padding_side",
        trainer.NO_CACHE: "load_from_cache_file download_mode",
        trainer.SAFETENSORS: "safe_serialization",
        "Tigon sizes its own shards": "max_shard_size",
        "checkpoints are always saved in the background": "use_flash_ckpt",
        trainer.BF16_SCALES: "bnb_4bit_use_double_quant",
        "the key precision decides the dtypes": "lora_dtype bnb_4bit_compute_dtype bnb_4bit_quant_storage",
        "the model's own chat template writes the chats": "template_backend is_binary_loss_scale",
        "evaluation reads every row": "val_dataset_shuffle",
        "an unknown argument is always an error": "ignore_args_error",
        "only ms-swift's self-cognition dataset reads it": "model_name model_author",
        trainer.OWN_PROGRESS: "acc_strategy enable_channel_loss log_entropy log_rollout_offpolicy_metrics",
        "it belongs to inference": "stream logprobs top_logprobs",
        trainer.OWN_DECODER: """
            vllm_pipeline_parallel_size vllm_enable_expert_parallel vllm_max_num_seqs vllm_max_model_len
            vllm_disable_custom_all_reduce vllm_enforce_eager vllm_limit_mm_per_prompt vllm_max_lora_rank
            vllm_enable_prefix_caching vllm_use_async_engine vllm_quantization vllm_reasoning_parser
            vllm_disable_cascade_attn vllm_mm_processor_cache_gb vllm_speculative_config vllm_engine_kwargs
            vllm_data_parallel_size vllm_enable_lora vllm_server_group_port vllm_server_pass_dataset
            enable_flattened_weight_sync async_generate
        """,
        FEATURE_IS_OFF: """
            num_labels problem_type mrl_dims hqq_axis ray_exp_name device_groups eval_dataset_args eval_limit
            eval_generation_config extra_eval_args galore_target_modules galore_rank galore_update_proj_gap
            galore_scale galore_proj_type galore_optim_per_parameter galore_with_embedding galore_quantization
            galore_proj_quant galore_proj_bits galore_proj_group_size galore_cos_threshold galore_gamma_proj
            galore_queue_size lisa_step_interval lora_ga_batch_size lora_ga_iters lora_ga_max_length
            lora_ga_direction lora_ga_scale lora_ga_stable_gamma fourier_n_frequency fourier_scaling
            boft_block_size boft_block_num boft_n_butterfly_factor boft_dropout vera_rank
            vera_projection_prng_key vera_dropout vera_d_initial adapter_act adapter_length adalora_target_r
            adalora_init_r adalora_tinit adalora_tfinal adalora_deltaT adalora_beta1 adalora_beta2
            adalora_orth_reg_weight llamapro_num_new_blocks llamapro_num_groups reft_layer_key reft_layers
            reft_rank reft_intervention_type reft_args cosine_min_len_value_wrong cosine_max_len_value_wrong
            cosine_min_len_value_correct cosine_max_len_value_correct cosine_max_len repetition_n_grams
            repetition_max_penalty soft_max_length soft_cache_length chord_sft_per_device_train_batch_size
            chord_enable_phi_function chord_mu_warmup_steps chord_mu_decay_steps chord_mu_peak chord_mu_valley
            max_turns completion_length_limit_scope gym_env max_resample_times tau_pos tau_neg rlsd_lambda
            rlsd_reweight_clip_range rlsd_lambda_warmup_steps rlsd_lambda_decay_steps rlsd_negative_only
            sdar_gate_beta real_tau fipo_decay_rate fipo_clip_range fipo_clip_high_only fipo_safety_threshold
            reward_model_type reward_model_revision reward_template teacher_model_type teacher_model_revision
            teacher_deepspeed teacher_tag_key teacher_kl_coef offload_teacher_model
        """,
        trainer.OTHER_STAGE: """
            num_ppo_epochs whiten_rewards kl_coef cliprange vf_coef cliprange_value gamma lam
            local_rollout_forward_batch_size num_sample_generations missing_eos_penalty desirable_weight
            undesirable_weight center_rewards_coefficient sft_alpha lmbda seq_kd gkd_logits_topk
        """,
    }
)

_UNSUPPORTED = unsupported(
    {
        Unsupported(
            "a template other than the model's own", _TEMPLATES, "Remove the key to use that"
        ): "template",
        Unsupported("a tool format other than the model's own"): "agent_template",
        Unsupported("a prefix for replies", advice="Set enable_thinking instead"): "response_prefix",
        Unsupported("replies without the template's empty reasoning", ON): "add_non_thinking_prefix",
        Unsupported("boxes in pixels", ("norm1000",)): "norm_bbox",
        Unsupported("a task other than causal_lm", ("causal_lm",)): "task_type",
        "augmenting decision data": "decision_drop_instructions decision_subsample_options "
        "decision_state_as_text decision_shuffle_fields",
        Unsupported(
            "choosing what trains by name or share", advice="Use finetuning_type: freeze or the freeze_ keys"
        ): "freeze_parameters freeze_parameters_regex freeze_parameters_ratio trainable_parameters "
        "trainable_parameters_regex",
        Unsupported(
            "choosing targets this way", advice="List them in target_modules, in which experts is a name too"
        ): "target_regex target_parameters",
        "training biases beside adapters": "lora_bias",
        Unsupported("another initialisation of adapters", ON): "init_weights",
        Unsupported("initialising some weights anew", advice="See train_from_scratch"): "init_strategy",
        trainer.ONLY_BLOCKWISE: "quant_method",
        trainer.ONLY_NF4: "bnb_4bit_quant_type",
        trainer.NO_ROPE_SCALING: "rope_scaling",
        trainer.NO_REVISION: "model_revision ref_model_revision",
        trainer.NO_BEAMS: "num_beams",
        "stop words": "stop_words",
        "guided decoding": "structured_outputs_regex",
        Unsupported("another optimizer", ("default", "multimodal", "lorap")): "optimizer",
        "the GaLore optimizer": "use_galore",
        "LISA": "lisa_activated_layers",
        Unsupported("ending a stream by epochs", advice="Set max_steps"): "max_epochs",
        Unsupported(
            "resuming only the weights", advice="Give the checkpoint as the model, or in adapters"
        ): "resume_only_model",
        Unsupported(
            "reading a checkpoint's args.json", advice="Give the arguments"
        ): "load_args load_data_args",
        Unsupported(
            "ms-swift's cached datasets", advice="Give the data as dataset, and set tokenized_path"
        ): "cached_dataset cached_val_dataset",
        Unsupported(
            "ms-swift's dataset registry", advice="Give the files' paths"
        ): "custom_dataset_info custom_register_path",
        "reading columns only by their standard names": "disable_auto_column_mapping",
        Unsupported("ms-swift's callbacks", advice="Give callbacks to tigon.Trainer"): "callbacks",
        Unsupported(
            "evaluation with EvalScope", advice="Give held-out data as val_dataset"
        ): "eval_use_evalscope",
        Unsupported("launching with Ray", advice="Remove the key, and set NNODES"): "use_ray",
        Unsupported("choosing GPUs in the config", (), "Export the variable instead"): "CUDA_VISIBLE_DEVICES",
        trainer.SWANLAB_SETUP: "swanlab_token swanlab_project swanlab_workspace swanlab_mode "
        "swanlab_notification_method swanlab_webhook_url swanlab_secret swanlab_sender_email "
        "swanlab_receiver_email swanlab_smtp_server swanlab_smtp_port swanlab_email_language",
        "a reward model": "reward_model reward_adapters reward_model_plugin",
        "a teacher model": "teacher_model teacher_adapters teacher_model_server",
        Unsupported("this name for the limit", advice="Set max_completion_length"): "response_length",
        "multi-turn rollouts": "multi_turn_scheduler use_gym_env",
        "CHORD": "chord_sft_dataset",
        "DAPO's dynamic sampling": "dynamic_sample",
        "leaving out truncated completions": "overlong_filter",
        Unsupported("another advantage estimator", ("grpo",)): "advantage_estimator",
        "a KL penalty within the reward": "kl_in_reward",
        "reweighting advantages": "advantage_reweight",
        "the SDAR loss": "sdar_loss_coef",
        "masking off-policy sequences": "off_policy_sequence_mask_delta",
        "another group size for evaluation": "num_generations_eval",
    }
)

# Megatron-SWIFT has these too, but its own method, targets and batch.
SHARED_CONVERSIONS: tuple[Conversion, ...] = (
    *TRAINER.conversions,
    *TRL.conversions,
    convert.precision,
    convert.adapters,
    convert.objective,
    convert.rewards,
    convert.rollout_correction,
    convert.datasets,
    convert.order,
    convert.interleaving,
    convert.columns,
    convert.strictness,
    convert.length,
    convert.system_prompt,
    convert.special_tokens,
    convert.loss_mask,
    convert.thinking,
    convert.images,
    convert.media_folder,
    convert.boxes,
    convert.videos,
    convert.evaluation,
    convert.metric,
    convert.output_folder,
)

SWIFT = Dialect(
    "ms-swift",
    {**TRAINER.rules, **TRL.rules, **_RENAMED, **_NO_EFFECT, **_UNSUPPORTED},
    (convert.method, convert.targets, convert.batch, *SHARED_CONVERSIONS),
    {
        "deepstack_is_projector": True,
        "lora_alpha": 32,
        "lora_dropout": 0.05,
        "lr_scheduler_type": "cosine",
        "weight_decay": 0.1,
        "adam_beta2": 0.95,
        "data_seed": 42,
        "per_device_eval_batch_size": 1,
        "logging_steps": 5,
    },
    nested=("ENV", "model_kwargs"),
)
