"""Small models, inputs and stock references that the tests share."""
