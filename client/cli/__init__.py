"""The `kfp-trainjob` command. Private."""
