"""Scores for completions. Nothing here imports torch, so a worker starts at once."""
