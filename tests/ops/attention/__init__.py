"""Attention and the delta rule, in training and in decoding."""
