"""What the tests on several ranks share."""
