"""The training step: forward, backward and the optimizer's update, on any number of ranks."""
