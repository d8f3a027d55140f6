"""Benchmarks of whole training steps and of single operators, with the peers beside them."""
