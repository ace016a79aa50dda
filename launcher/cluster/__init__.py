"""The Kubernetes backend, which creates a job and ties it to a lease."""
