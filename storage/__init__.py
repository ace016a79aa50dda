"""Bytes and commit records in a folder, on a PVC or in S3. Private."""

__all__: list[str] = []
