# Fine-tunes Qwen3-VL-2B on image chats:
#   tigon train examples/qwen3_vl_full_sft.yaml dataset=my_chats.jsonl
# Each line of the dataset is a chat like this one; image paths are relative to the file.
#   {"messages": [{"role": "user", "content": "<image>What is this?"},
#                 {"role": "assistant", "content": "A tigon."}], "images": ["cub.jpg"]}
model_name_or_path: Qwen/Qwen3-VL-2B-Instruct
stage: sft
finetuning_type: full
freeze_vision_tower: false
freeze_multi_modal_projector: false

dataset: my_chats.jsonl
cutoff_len: 4096
image_max_pixels: 589824

per_device_train_batch_size: 8
gradient_accumulation_steps: 2
num_train_epochs: 1
learning_rate: 1e-5
vision_lr: 2e-6
lr_scheduler_type: cosine
warmup_ratio: 0.03
bf16: true

output_dir: saves/qwen3-vl-2b
logging_steps: 10
