"""Runs a compiled pipeline on this computer."""

__all__: list[str] = []
