"""Builds an inner pipeline again, with more inputs or outputs than its function declares.

KFP compiles a pipeline where it is defined, before anyone has said where its inputs come from or
what its outputs are for. Our steps need to know both.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from kfp_trainjob.components.config.site import DEFAULT_SITE, Site, choose_site
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.util.log import logger

Channels = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class InnerPipeline:
    pipeline: Any  # KFP's record of its tasks.
    outputs: Mapping[str, list[Any]]  # What each may be: several after a `dsl.OneOf`.
    default_site: Site  # The site that its steps got if they named none.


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
        site = Site()
        with contextlib.suppress(UsageError):  # A step that needed it has already failed.
            site = choose_site(None)
        _BUILT[id(component_spec)] = InnerPipeline(pipeline, choices, site)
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


def up_to_date(graph: Any) -> Any:
    """Return a pipeline that was decorated earlier, with a `Client`'s site and today's code.

    Without a `Client` at work, the pipeline is returned as it is.
    """
    site, first = DEFAULT_SITE.get(), built(graph.component_spec)
    if site is None or first is None or first.default_site is site:
        return graph
    again = _with_site(graph, first.default_site)
    (old_steps, old_code), (new_steps, new_code) = _steps_and_code(graph), _steps_and_code(again)
    if old_steps != new_steps:
        if site == first.default_site and old_code == new_code:
            return graph
        raise UsageError(
            f"The pipeline {graph.name} must be built again to get the client's site or its "
            "changed code, and its function now builds other steps than when it was defined.",
            fix="Define it again, or leave out @dsl.pipeline so that the client builds it. Pass "
            "what changes, such as a time or a loop's variable, as its parameter.",
        )
    if old_code != new_code:
        logger.info(
            f"note: The code of {graph.name} has changed since it was defined. The new code runs."
        )
    return again if site == first.default_site else _with_site(graph, site)


def _with_site(graph: Any, site: Site) -> Any:
    token = DEFAULT_SITE.set(site)
    try:
        copy = rebuild(graph, {}, lambda: None, lambda _: {})
    finally:
        DEFAULT_SITE.reset(token)
    info = copy.component_spec.implementation.graph.pipeline_info
    info.display_name = graph.pipeline_spec.pipeline_info.display_name
    return copy


def _steps_and_code(graph: Any) -> tuple[object, list[str]]:
    """Return the compiled steps without the code that they ship, and that code."""
    spec, code = type(graph.pipeline_spec)(), []
    spec.CopyFrom(graph.pipeline_spec)
    for component in (spec.root, *spec.components.values()):
        for task in component.dag.tasks.values():
            if "code" in task.inputs.parameters:
                code.append(task.inputs.parameters["code"].runtime_value.constant.string_value)
                del task.inputs.parameters["code"]
    return (spec.root.dag, spec.components, spec.deployment_spec, graph.platform_spec), sorted(code)
