"""Each operator against its definition in plain PyTorch."""
