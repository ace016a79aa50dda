"""Turns a call of `train` and its siblings into a KFP task, at compile time."""

__all__: list[str] = []
