"""Each operator beside its form in plain PyTorch, for `tigon doctor` and for the tests."""
