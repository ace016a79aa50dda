"""Stores bytes in a folder, on a PVC or in S3."""
