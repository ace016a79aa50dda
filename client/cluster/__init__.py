"""What the commands `jobs`, `doctor` and `manifests` do with a cluster."""
