"""Access to the Kubernetes API."""

__all__: list[str] = []
