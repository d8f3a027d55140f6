"""Readers that find a dataset's files and give their rows as they are stored."""
