"""`tigon demo`: a small model, pictures to teach it with, and a quiz on pictures that it has not seen."""
