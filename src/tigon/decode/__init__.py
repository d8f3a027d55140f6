"""Decoding on the training weights: prompts in, completions out."""
