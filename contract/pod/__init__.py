"""Rules for a pod's resources and environment, which the launcher and a node both apply."""
