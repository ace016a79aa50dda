"""Reads users' images and tables as they have them. No torch."""

__all__: list[str] = []
