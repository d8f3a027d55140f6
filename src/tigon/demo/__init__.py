"""`tigon demo`: trains a small model on synthetic images, and evaluates it on held-out ones."""
