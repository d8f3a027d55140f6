"""Properties that every operator must have."""
