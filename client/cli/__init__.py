"""The `kfp-trainjob` command. Private."""

__all__: list[str] = []
