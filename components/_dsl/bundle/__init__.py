"""Collects the code that is shipped with a step."""

__all__: list[str] = []
