"""Lets the several tasks of `retrain` or `sweep` be ordered like one task."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kfp.dsl import PipelineTask
    from typing_extensions import Self


class StepGroup:
    """A mixin for the named tuple of a group's outputs."""

    def spanning(self, first: "PipelineTask", last: Callable[[], "PipelineTask"]) -> "Self":
        """Record the first task, and a function that returns or adds the last one."""
        self._first, self._last = first, last
        return self

    def after(self, *tasks: "PipelineTask | StepGroup") -> "Self":
        """Start these steps only when the tasks, retrainings or sweeps have finished."""
        self._first.after(*(t.last_task if isinstance(t, StepGroup) else t for t in tasks))
        return self

    @functools.cached_property
    def last_task(self) -> "PipelineTask":
        """The task that ends these steps, to pass to another task's `after`."""
        return self._last()
