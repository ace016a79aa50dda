"""Jobs that come from a user's own Kubernetes manifest."""

__all__: list[str] = []
