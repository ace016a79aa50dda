"""The `Checkpointer`, and the files that hold a model's weights."""
