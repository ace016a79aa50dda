"""The training loop that runs every recipe."""
