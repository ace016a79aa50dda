"""Helpers that need only the standard library."""

__all__: list[str] = []
