"""The typed arguments of each step, and the site."""

__all__: list[str] = []
