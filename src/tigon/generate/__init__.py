"""Text generation with a KV cache, on the same weights and kernels as training."""
