"""Checks of the operators that have no gradient, or whose results must be exact."""
