"""Launch commands with the arguments that each trainer's own Qwen3-VL examples use.

Each has `{model}` and `{rows}` in place of its paths.
"""

import shlex

_SWIFT = """
    --model {model} --dataset '{rows}#12' '{rows}#3' --split_dataset_ratio 0.01 --load_from_cache_file true
    --output_dir out --num_train_epochs 1 --eval_steps 100 --save_steps 100 --max_length 4096 --packing true
    --dataset_num_proc 4 --dataloader_num_workers 4
"""
_QWEN = """
    --model_name_or_path {model} --dataset_use {rows},{rows}%50 --deepspeed zero3.json --output_dir out --bf16
    --tune_mm_llm True --tune_mm_mlp True --tune_mm_vision False --data_flatten True --model_max_length 8192
    --max_pixels 50176 --min_pixels 784 --per_device_train_batch_size 4 --gradient_accumulation_steps 4
    --num_train_epochs 0.5 --learning_rate 1e-5 --warmup_ratio 0.03 --lr_scheduler_type cosine
    --eval_strategy no --save_steps 1000 --logging_steps 1 --gradient_checkpointing True
"""
_SERIES = """
    --model_id {model} --data_path {rows} --image_folder . --deepspeed zero3.json --output_dir out
    --use_liger_kernel True --disable_flash_attn2 False --bf16 True --fp16 False --tf32 True
    --image_min_pixels 4096 --image_max_pixels 16384 --lazy_preprocess True --remove_unused_columns False
    --learning_rate 1e-4 --vision_lr 2e-6 --merger_lr 1e-5 --weight_decay 0.1 --num_train_epochs 1
    --per_device_train_batch_size 4 --logging_steps 1 --gradient_checkpointing True
"""
_SERIES_LORA = f"""{_SERIES}
    --lora_enable True --use_dora False --lora_namespan_exclude "['lm_head', 'embed_tokens']" --lora_rank 32
    --lora_alpha 64 --num_lora_modules -1 --freeze_llm True
"""

COMMANDS = {
    "swift": f"""{_SWIFT}
        --tuner_type lora --torch_dtype bfloat16 --target_modules all-linear --freeze_vit true
        --freeze_aligner true --lora_rank 8 --attn_impl flash_attn --padding_free true --deepspeed zero2
        --experts_impl grouped_mm --router_aux_loss_coef 1e-3 --vit_gradient_checkpointing false
        --per_device_train_batch_size 1 --gradient_accumulation_steps 2 --warmup_ratio 0.05
    """,
    "megatron": f"""{_SWIFT}
        --tuner_type lora --micro_batch_size 1 --global_batch_size 4 --lr 1e-4 --min_lr 1e-5
        --lr_warmup_fraction 0.05 --tensor_model_parallel_size 1 --expert_tensor_parallel_size 1
        --expert_model_parallel_size 1 --sequence_parallel true --moe_permute_fusion true
        --moe_grouped_gemm true --moe_aux_loss_coeff 1e-6 --moe_expert_capacity_factor 2
        --recompute_granularity full --recompute_num_layers 1 --finetune true --no_save_optim true
        --no_save_rng true --save_safetensors true --attention_backend flash
    """,
    "qwen": _QWEN,
    "qwen_lora": f"{_QWEN} --lora_enable True",
    "series": f"{_SERIES} --freeze_llm False --freeze_vision_tower False --freeze_merger False",
    "series_lora": f"{_SERIES_LORA} --freeze_vision_tower False --freeze_merger False",
    "series_merger": f"{_SERIES_LORA} --freeze_vision_tower True --freeze_merger False",
    "series_vision_lora": f"{_SERIES_LORA} --vision_lora True --freeze_vision_tower --freeze_merger",
}


def arguments_of(name, model="model", rows="rows.json"):
    return shlex.split(COMMANDS[name].format(model=model, rows=rows))
