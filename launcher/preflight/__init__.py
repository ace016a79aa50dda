"""The checks that run before a job is created, and that `doctor` shows."""
