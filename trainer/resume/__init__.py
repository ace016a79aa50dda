"""The parts of the Checkpointer. Private."""

__all__: list[str] = []
