"""What the tests of `tigon.liger` share."""
