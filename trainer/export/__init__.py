"""Writes a model in each export format, and verifies the result."""
