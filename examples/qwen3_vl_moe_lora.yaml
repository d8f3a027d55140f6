# Fine-tunes Qwen3-VL-30B-A3B with LoRA on one 80 GB GPU, and then merges the adapter:
#   tigon train examples/qwen3_vl_moe_lora.yaml dataset=my_chats.jsonl
#   tigon export examples/export/qwen3_vl_moe.yaml
model_name_or_path: Qwen/Qwen3-VL-30B-A3B-Instruct
finetuning_type: lora
lora_target: all,experts
lora_rank: 16

dataset: my_chats.jsonl
cutoff_len: 4096

per_device_train_batch_size: 8
num_train_epochs: 1
learning_rate: 1e-4
lr_scheduler_type: cosine
warmup_ratio: 0.03
pure_bf16: true

output_dir: saves/qwen3-vl-30b-lora
logging_steps: 10
