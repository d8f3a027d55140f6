"""Stock transformers models on Tigon's operators: one declaration a family, and one forward a level."""
