"""A run's metrics: its history, progress display, reporters and result files."""
