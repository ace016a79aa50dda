"""The public `log_metrics`, which needs only the standard library."""

import contextlib
import math
import numbers
import os
import sys
from collections.abc import Mapping
from typing import SupportsFloat, SupportsIndex

from kfp_trainjob.contract import events
from kfp_trainjob.contract.errors import UsageError

_next_step = 0


def log_metrics(metrics: Mapping[str, SupportsFloat], step: SupportsIndex | None = None) -> None:
    """Report metrics to the step's log, its report and the site's trackers.

    Every rank may call it, and only the values of rank 0 are reported. Outside a job, it logs
    them as one readable line.

    Args:
        metrics: Names and their values. A value is a Python number, or a NumPy or torch scalar.
        step: The training step. By default it is one more than in the previous call, and 0 in a
            process's first call. Pass it in a job that can resume.
    """
    global _next_step
    if not isinstance(metrics, Mapping):
        raise UsageError(
            f"log_metrics takes a dict of names and numbers, and got a value {_describe(metrics)}.",
            fix='Call it as in log_metrics({"loss": loss}, step).',
        )
    values = {_name(name): _value(name, value) for name, value in metrics.items()}
    at = _next_step if step is None else _step(step)
    _next_step = at + 1
    if values and _is_first_rank():
        events.emit(events.Metrics(at, values))


def _name(name: object) -> str:
    if isinstance(name, str) and name.strip() and len(name) <= events.MAX_NAME_CHARS:
        return name
    raise UsageError(
        f"log_metrics cannot use {name!r:.80} as the name of a metric.",
        fix=f"Use a string of 1 to {events.MAX_NAME_CHARS} characters.",
    )


def _value(name: str, value: object) -> float:
    number = _unwrap(value)
    if isinstance(number, numbers.Real):
        with contextlib.suppress(OverflowError):
            return float(number)
    raise UsageError(
        f"The metric {name!r} is {_describe(value)}, and log_metrics takes one number that fits a "
        "float.",
        fix="Pass a Python, NumPy or torch scalar. Reduce an array first, as with .mean().",
    )


def _step(step: object) -> int:
    number = _unwrap(step)
    if type(number) is int and 0 <= number <= events.MAX_STEP:
        return number
    raise UsageError(
        f"log_metrics got the step {step!r:.80}.", fix="Pass an integer that is 0 or more."
    )


def _unwrap(value: object) -> object:
    """Return the Python value of an array or a tensor that has one element."""
    if hasattr(value, "item") and hasattr(value, "shape") and math.prod(value.shape) == 1:
        return value.item()
    return value


def _describe(value: object) -> str:
    shape = tuple(getattr(value, "shape", ()))
    return f"of type {type(value).__name__}" + (f" and shape {shape}" if shape else "")


def _is_first_rank() -> bool:
    # A script that spawns its own processes gives them a rank without setting $RANK.
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return os.environ.get("RANK", "0") == "0"
