"""What the tests of data loading share."""
