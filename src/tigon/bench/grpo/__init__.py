"""Benchmarks of GRPO steps and their rollouts."""
