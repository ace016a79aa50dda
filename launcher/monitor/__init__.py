"""Derives a job's state from its objects on the cluster."""

__all__: list[str] = []
