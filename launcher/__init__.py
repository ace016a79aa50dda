"""Starts a job once, follows it, explains it and stops it. Private."""

__all__: list[str] = []
