"""`tigon train`: set-up, the training loop, saving and resuming."""
