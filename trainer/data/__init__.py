"""Datasets: how they are fetched, split, cached and loaded."""

__all__: list[str] = []
