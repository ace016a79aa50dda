"""Builds an inner pipeline again, with more inputs or outputs than its function declares.

KFP compiles a pipeline where it is defined, before anyone has said where its inputs come from or
what its outputs are for. Our steps need to know both.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from kfp_trainjob.contract.errors import UsageError

Channels = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class InnerPipeline:
    pipeline: Any  # KFP's record of its tasks.
    outputs: Mapping[str, list[Any]]  # What each may be: several after a `dsl.OneOf`.


# By the id of a component's spec, which is not hashable.
_BUILT: dict[int, InnerPipeline] = {}


@functools.cache
def record() -> None:
    """Remember from now on what each pipeline returns."""
    from kfp.compiler import pipeline_spec_builder as builder

    stock = builder.create_pipeline_spec

    def create(*, pipeline: Any, component_spec: Any, pipeline_outputs: Any, **rest: Any) -> Any:
        outputs = builder.convert_pipeline_outputs_to_dict(pipeline_outputs)
        # The compiler is about to put its own channels into each OneOf.
        choices = {name: _choices(each) for name, each in outputs.items()}
        _BUILT[id(component_spec)] = InnerPipeline(pipeline, choices)
        weakref.finalize(component_spec, _BUILT.pop, id(component_spec), None)
        given = {"pipeline": pipeline, "component_spec": component_spec}
        return stock(**given, pipeline_outputs=pipeline_outputs, **rest)

    builder.create_pipeline_spec = create


def _choices(channel: Any) -> list[Any]:
    from kfp.dsl.pipeline_channel import OneOfMixin

    return list(channel.channels) if isinstance(channel, OneOfMixin) else [channel]


def built(component_spec: Any) -> InnerPipeline | None:
    return _BUILT.get(id(component_spec))


def rebuild(
    graph: Any,
    inputs: Channels,
    before: Callable[[], None],
    more_outputs: Callable[[Channels], Channels],
) -> Any:
    """Return the pipeline with an input like each of `inputs`. Both functions run inside it."""
    from kfp.compiler import pipeline_spec_builder as builder
    from kfp.dsl import graph_component, pipeline_context, structures

    old = graph.component_spec
    spec = dataclasses.replace(old, implementation=structures.Implementation())
    spec.inputs = {**(old.inputs or {})}
    spec.inputs |= {name: structures.InputSpec(type=c.channel_type) for name, c in inputs.items()}

    @functools.wraps(graph.pipeline_func)
    def function(*arguments: Any) -> Channels:
        before()
        outputs = builder.convert_pipeline_outputs_to_dict(graph.pipeline_func(*arguments))
        added = more_outputs(outputs)
        declared = {name: structures.OutputSpec(type=c.channel_type) for name, c in added.items()}
        spec.outputs = {**(old.outputs or {}), **declared}
        return {**outputs, **added}

    context = pipeline_context.Pipeline
    outer, context._default_pipeline = context._default_pipeline, None
    try:
        return graph_component.GraphComponent(spec, function, None, graph.pipeline_config)
    finally:
        context._default_pipeline = outer


def check_repeatable(graph: Any) -> None:
    """A function that reads a variable which has changed since would build other steps."""
    copy = rebuild(graph, {}, lambda: None, lambda _: {})
    first, second = graph.pipeline_spec, copy.pipeline_spec
    parts = ("components", "deployment_spec")
    is_same = all(getattr(first, part) == getattr(second, part) for part in parts)
    if (
        not is_same
        or first.root.dag != second.root.dag
        or graph.platform_spec != copy.platform_spec
    ):
        raise UsageError(
            f"The pipeline {graph.name} builds other steps each time its function runs, so its "
            "steps cannot be given the settings of the training or the evaluation outside it.",
            fix="Pass what changes, such as a time or a loop's variable, as its parameter.",
        )
