"""Reward functions. Nothing here imports torch, so that a worker process starts quickly."""
