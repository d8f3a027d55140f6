"""Patches stock transformers models, by instance, to run on Tigon's kernels."""
