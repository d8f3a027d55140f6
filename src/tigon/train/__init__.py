"""`tigon train`: the config, the checkpoint, the optimizer step and the loop around it."""
