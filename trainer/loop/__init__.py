"""The training loop that runs every recipe."""

__all__: list[str] = []
