"""One module for each command of `kfp-trainjob`."""

__all__: list[str] = []
