"""The `Checkpointer`, and the files that hold a model's weights."""

__all__: list[str] = []
