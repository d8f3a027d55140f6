"""What the tests with other trainers share."""
