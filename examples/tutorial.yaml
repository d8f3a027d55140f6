# Trains a LoRA adapter on the six chats beside this file, as docs/tutorial.md explains. A CPU is enough:
#   tigon train examples/tutorial.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: sft
finetuning_type: lora
lora_rank: 16

dataset: examples/big_cats.jsonl

eval_dataset: examples/big_cats_test.jsonl
eval_metrics: rouge
max_new_tokens: 30

per_device_train_batch_size: 6
num_train_epochs: 10
learning_rate: 2e-3

output_dir: saves/big-cats-lora
