"""Training on many ranks, applied from outside the model."""
