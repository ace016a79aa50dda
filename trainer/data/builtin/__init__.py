"""The datasets that are known by name."""

__all__: list[str] = []
