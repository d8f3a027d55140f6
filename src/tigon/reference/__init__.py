"""The operators' references in plain PyTorch, which `tigon doctor` and the tests compare them with."""
