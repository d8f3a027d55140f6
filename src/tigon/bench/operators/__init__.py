"""Benchmarks of single operators. Each module's `problems` yields the shapes that it is timed on."""
