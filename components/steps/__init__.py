"""What each step does when it runs. A step's module has its name, and a function `run`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from kfp_trainjob.components.config.step_arguments import Arguments
from kfp_trainjob.components.steps.common.context import Context


@dataclass(frozen=True)
class Step:
    inputs: Mapping[str, Any]
    arguments: Arguments
    context: Context
