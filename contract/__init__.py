"""What the launcher and the trainer must agree on, in the standard library alone. Private."""

__all__: list[str] = []
