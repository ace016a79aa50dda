"""The HTML reports of the steps."""

__all__: list[str] = []
