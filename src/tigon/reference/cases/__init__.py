"""For each operator: random inputs, the call to Tigon and the same computation in plain PyTorch."""
