"""Single operators, each timed beside its baselines."""
