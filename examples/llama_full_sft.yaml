# Fine-tunes all the weights of a small Llama-family model on the chats beside this file. A CPU is enough:
#   tigon train examples/llama_full_sft.yaml
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
stage: sft
finetuning_type: full

dataset: examples/big_cats.jsonl

per_device_train_batch_size: 3
num_train_epochs: 5
learning_rate: 1e-4

output_dir: saves/smollm2-135m
logging_steps: 1
