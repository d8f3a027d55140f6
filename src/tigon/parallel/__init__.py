"""Data, tensor, context, pipeline and expert parallelism, applied from outside the model."""
