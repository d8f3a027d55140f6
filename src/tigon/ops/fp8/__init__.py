"""The operators whose GEMMs run in FP8."""
