# Merges the adapter that examples/qwen3_vl_moe_lora.yaml trains into its base model:
#   tigon export examples/export/qwen3_vl_moe.yaml
model_name_or_path: Qwen/Qwen3-VL-30B-A3B-Instruct
adapter_name_or_path: saves/qwen3-vl-30b-lora
export_dir: saves/qwen3-vl-30b-merged
