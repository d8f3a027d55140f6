"""Functions that turn bench/results into the docs' tables, with one module for each topic."""
