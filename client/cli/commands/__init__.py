"""One module for each command of `kfp-trainjob`."""
