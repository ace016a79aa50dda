"""Builds an inner pipeline again, with more inputs or outputs than its function declares.

KFP compiles a pipeline where it is defined, before anyone has said where its inputs come from or
what its outputs are for. Our steps need to know both.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

from kfp_trainjob.components._dsl import kfp_internals
from kfp_trainjob.components.config.site import DEFAULT_SITE, Site, choose_site
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.util.log import logger

if TYPE_CHECKING:
    from kfp.dsl.graph_component import GraphComponent
    from kfp.dsl.pipeline_channel import PipelineChannel
    from kfp.dsl.pipeline_context import Pipeline
    from kfp.dsl.structures import ComponentSpec
    from kfp.pipeline_spec.pipeline_spec_pb2 import PipelineSpec

Channels = Mapping[str, "PipelineChannel"]


@dataclasses.dataclass(frozen=True)
class InnerPipeline:
    pipeline: "Pipeline"  # KFP's record of its tasks.
    outputs: Mapping[str, list["PipelineChannel"]]  # What each may be: several after a `dsl.OneOf`.
    default_site: Site  # The site that its steps got if they named none.


# By the id of a component's spec, which is not hashable.
_BUILT: dict[int, InnerPipeline] = {}


def record(pipeline: "Pipeline", component_spec: "ComponentSpec", outputs: Channels) -> None:
    """Remember what a pipeline returns, before the compiler puts its own channels into a OneOf."""
    choices = {
        name: list(each.channels) if isinstance(each, kfp_internals.OneOfMixin) else [each]
        for name, each in outputs.items()
    }
    site = Site()
    with contextlib.suppress(UsageError):  # A step that needed it has already failed.
        site = choose_site(None)
    _BUILT[id(component_spec)] = InnerPipeline(pipeline, choices, site)
    weakref.finalize(component_spec, _BUILT.pop, id(component_spec), None)


def built(component_spec: "ComponentSpec") -> InnerPipeline | None:
    return _BUILT.get(id(component_spec))


def rebuild(
    graph: "GraphComponent",
    inputs: Channels,
    before: Callable[[], None] = lambda: None,
    more_outputs: Callable[[Channels], Channels] = lambda _: {},
) -> "GraphComponent":
    """Return the pipeline with an input like each of `inputs`. Both functions run inside it."""
    old = graph.component_spec
    spec = dataclasses.replace(old, implementation=kfp_internals.Implementation())
    more_inputs = {name: kfp_internals.InputSpec(c.channel_type) for name, c in inputs.items()}
    spec.inputs = {**(old.inputs or {}), **more_inputs}

    @functools.wraps(graph.pipeline_func)
    def function(*arguments: object) -> Channels:
        before()
        outputs = kfp_internals.convert_pipeline_outputs_to_dict(graph.pipeline_func(*arguments))
        added = more_outputs(outputs)
        declared = {name: kfp_internals.OutputSpec(c.channel_type) for name, c in added.items()}
        spec.outputs = {**(old.outputs or {}), **declared}
        return {**outputs, **added}

    return kfp_internals.build_pipeline(spec, function, graph.pipeline_config)


def check_repeatable(graph: "GraphComponent") -> None:
    """A function that reads a variable which has changed since would build other steps."""
    copy = rebuild(graph, {})
    if _steps(graph.pipeline_spec, graph) != _steps(copy.pipeline_spec, copy):
        raise UsageError(
            f"The pipeline {graph.name} builds other steps each time its function runs, so its "
            "steps cannot be given the settings of the training or the evaluation outside it.",
            fix="Pass what changes, such as a time or a loop's variable, as its parameter.",
        )


def up_to_date(graph: "GraphComponent") -> "GraphComponent":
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


@contextlib.contextmanager
def default_site(site: Site | None) -> Iterator[None]:
    """Give this site to the steps that name none, in the pipelines that this thread builds."""
    token = DEFAULT_SITE.set(site)
    try:
        yield
    finally:
        DEFAULT_SITE.reset(token)


def _with_site(graph: "GraphComponent", site: Site) -> "GraphComponent":
    with default_site(site):
        copy = rebuild(graph, {})
    info = copy.component_spec.implementation.graph.pipeline_info
    info.display_name = graph.pipeline_spec.pipeline_info.display_name
    return copy


def _steps_and_code(graph: "GraphComponent") -> tuple[object, list[str]]:
    """Return the compiled steps without the code that they ship, and that code."""
    spec, code = type(graph.pipeline_spec)(), []
    spec.CopyFrom(graph.pipeline_spec)
    for component in (spec.root, *spec.components.values()):
        for task in component.dag.tasks.values():
            if "code" in task.inputs.parameters:
                code.append(task.inputs.parameters["code"].runtime_value.constant.string_value)
                del task.inputs.parameters["code"]
    return _steps(spec, graph), sorted(code)


def _steps(spec: "PipelineSpec", graph: "GraphComponent") -> object:
    return spec.root.dag, spec.components, spec.deployment_spec, graph.platform_spec
