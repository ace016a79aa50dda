"""One frozen dataclass for the arguments of each step."""

__all__: list[str] = []
