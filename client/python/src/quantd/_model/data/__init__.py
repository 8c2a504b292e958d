"""From the data that a user names to the tokens that a model runs."""
