"""What runs on the user's computer: the `Client`, and the command that calls it."""
