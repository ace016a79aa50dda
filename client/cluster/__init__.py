"""What the commands `jobs`, `doctor` and `manifests` do with a cluster."""

__all__: list[str] = []
