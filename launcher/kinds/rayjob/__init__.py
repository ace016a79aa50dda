"""KubeRay's RayJob."""

__all__: list[str] = []
