"""Predicts a run's memory and time from a model's config, the data's lengths and a cluster."""
