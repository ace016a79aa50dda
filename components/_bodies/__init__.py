"""What each step does when it runs. A step's module has its name, and a function `run`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kfp_trainjob.components._checks import Arguments
from kfp_trainjob.components._context import Context


@dataclass(frozen=True)
class Step:
    inputs: Mapping[str, Any]
    arguments: Arguments
    context: Context
