"""A pod's main process. It needs only the standard library."""
