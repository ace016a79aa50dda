"""The typed arguments of each step, and the site."""
