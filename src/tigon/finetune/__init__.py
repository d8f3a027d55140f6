"""Which parameters train: LoRA adapters, frozen parts and parameter groups."""
