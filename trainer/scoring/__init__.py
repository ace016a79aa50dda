"""Turns a model's outputs and the right answers into scores. It needs NumPy, and no framework."""

__all__: list[str] = []
