"""Derives a job's state from its objects on the cluster."""
