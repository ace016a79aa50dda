"""Reads a file of manifests, and finds the faults that any kind of document can have."""
