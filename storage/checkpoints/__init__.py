"""The commit protocol of checkpoints, and the series that a training saves."""
