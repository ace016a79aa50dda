"""Expands the token that stands for a job's output folder."""

import os
from typing import TypeVar

from kfp_trainjob.contract import env, params

_Value = TypeVar("_Value")


def expand(value: _Value, folder: os.PathLike[str] | str) -> _Value:
    """Return a copy of a string, a list or a dict, with `folder` in place of each token."""

    def in_leaf(leaf: object) -> object:
        return leaf.replace(env.OUTPUT_DIR_TOKEN, str(folder)) if isinstance(leaf, str) else leaf

    expanded: _Value = params.map_leaves(value, in_leaf)
    return expanded
