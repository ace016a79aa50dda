"""What each step does when it runs. `config/step_table.py` names each one's function."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from kfp_trainjob.components.config.fields import Arguments
from kfp_trainjob.components.steps.common.context import Context

_Arguments = TypeVar("_Arguments", bound=Arguments, covariant=True)


@dataclass(frozen=True)
class Step(Generic[_Arguments]):
    inputs: Mapping[str, Any]  # As KFP's executor passes them, with the artifacts.
    arguments: _Arguments
    context: Context
