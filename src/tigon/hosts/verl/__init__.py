"""Tigon inside verl, selected by `use_liger`."""
