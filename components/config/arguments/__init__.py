"""One frozen dataclass for the arguments of each step."""
