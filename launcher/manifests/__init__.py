"""Turns a request, or a user's own manifest, into Kubernetes objects."""
