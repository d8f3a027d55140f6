"""Benchmarks of supervised training steps, in each system's own loop, in Trainer, or as one rank."""
