"""What several steps share when they run."""

__all__: list[str] = []
