"""`tigon profile` and its callback: where a step's time and memory go, and what would help."""
