"""Collects the code that is shipped with a step."""
