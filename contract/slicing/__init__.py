"""Cuts a module down to some of its names, with all that can affect them, or refuses.

A pipeline file imports kfp, which a job lacks, and a script without a `__main__` guard would
train again when imported for its model class. Neither can be imported whole.
"""
