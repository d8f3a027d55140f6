"""The training objectives. Each declares its data, its reference model and its metrics."""
