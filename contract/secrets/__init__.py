"""Keeps secrets out of YAML files, logs and stored records."""
