"""Stores checkpoints, exports and aliases in a folder, on a PVC or in S3. It is private."""
