"""Stores bytes in a folder, on a PVC or in S3."""

__all__: list[str] = []
