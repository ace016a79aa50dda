"""Turns a call of `train` and its siblings into a KFP task, at compile time."""
