"""Scores a model on held-out data. It needs NumPy, and no training framework."""
