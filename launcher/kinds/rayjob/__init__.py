"""KubeRay's RayJob."""
