# Trains all of Qwen3-VL-30B-A3B with GRPO on eight 80 GB GPUs, with the settings of verl's Geometry3K script:
#   tigon train examples/qwen3_vl_moe_grpo.yaml dataset=geo3k/train.parquet eval_dataset=geo3k/test.parquet
# For one GPU, add finetuning_type=lora learning_rate=1e-5 global_batch_size=64.
model_name_or_path: Qwen/Qwen3-VL-30B-A3B-Instruct
stage: grpo
finetuning_type: full
bf16: true

dataset: train.parquet
eval_dataset: test.parquet
cutoff_len: 1024
reward_function: boxed_math,format
reward_weights: 0.9,0.1

global_batch_size: 512
num_generations: 5
max_new_tokens: 2048
num_mini_batches: 4
kl_loss_coef: 0.01
rollout_is: sequence
rollout_is_batch_normalize: true
rollout_ratio_bounds: 0.6,1.6

num_train_epochs: 15
learning_rate: 1e-6
lr_scheduler_type: constant
weight_decay: 0.01

output_dir: saves/qwen3-vl-30b-grpo
logging_steps: 1
eval_strategy: steps
eval_steps: 5
save_steps: 20
save_total_limit: 2
