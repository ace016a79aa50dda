"""Corrects how KFP's compiler merges an inner pipeline into an outer one.

It renames the steps whose names both have one by one, in no fixed order. So a step can end up with
another one's code, mounts and Secrets, and two compiles differ. Here all get free names first.
"""

import copy
import functools
import itertools
from collections.abc import Collection
from typing import Any


@functools.cache
def correct() -> None:
    from kfp.compiler import pipeline_spec_builder as builder

    stock = builder.merge_deployment_spec_and_component_spec

    def merge(*, sub_pipeline_spec: Any, sub_platform_spec: Any, **outer: Any) -> Any:
        inner, platform = copy.deepcopy(sub_pipeline_spec), copy.deepcopy(sub_platform_spec)
        executors = inner.deployment_spec["executors"].fields
        labels = _free_names(executors, outer["main_deployment_config"].executors)
        names = _free_names(inner.components, outer["main_pipeline_spec"].components)
        _rename(inner.components, names)
        for each in (
            executors,
            *(p.deployment_spec.executors for p in platform.platforms.values()),
        ):
            _rename(each, labels)
        for component in (inner.root, *inner.components.values()):
            if component.executor_label in labels:
                component.executor_label = labels[component.executor_label]
            for task in component.dag.tasks.values():
                task.component_ref.name = names.get(
                    task.component_ref.name, task.component_ref.name
                )
        return stock(sub_pipeline_spec=inner, sub_platform_spec=platform, **outer)

    builder.merge_deployment_spec_and_component_spec = merge


def _free_names(inner: Collection[str], outer: Collection[str]) -> dict[str, str]:
    taken, names = {*inner, *outer}, {}
    for old in sorted(set(inner) & set(outer)):
        names[old] = next(new for n in itertools.count(2) if (new := f"{old}-{n}") not in taken)
        taken.add(names[old])
    return names


def _rename(messages: Any, names: dict[str, str]) -> None:
    for old in names.keys() & set(messages):
        messages[names[old]].CopyFrom(messages[old])
        del messages[old]
