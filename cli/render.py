"""`kfp-trainjob jobs render`: the jobs that a pipeline's train steps would create."""

import argparse
import json
import os
from typing import Any

from kfp_trainjob.cli import loading, parameters, target
from kfp_trainjob.components import _plan, _preflight, _request
from kfp_trainjob.components._context import Context
from kfp_trainjob.components._values import LATER
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.log import say
from kfp_trainjob.launcher import fit, jobs, kinds, rights
from kfp_trainjob.launcher.api import ignoring
from kfp_trainjob.launcher.checks import Cluster
from kfp_trainjob.launcher.kinds import schema
from kfp_trainjob.launcher.kinds.kind import Facts
from kfp_trainjob.launcher.objects import Object
from kfp_trainjob.launcher.request import derive_key
from kfp_trainjob.launcher.runtimes import CLUSTER_WIDE


def main(options: argparse.Namespace) -> None:
    target.tell_steps(options, on_cluster=True)
    spec = loading.load(options.pipeline, options.site).pipeline_spec
    steps = _plan.steps(spec, parameters.resolve(spec, options.param))
    objects = [each for step in steps if step.kind == "train" for each in _render(step, options)]
    if not objects:
        raise UsageError(f"{options.pipeline} has no train step.", fix="Name a pipeline with one.")
    if options.json:
        print(json.dumps(objects))
    else:
        print(rights.as_yaml(objects), end="")


def _render(step: _plan.PlannedStep, options: argparse.Namespace) -> list[Object]:
    arguments = step.arguments() or {}
    if unknown := [name for name, value in arguments.items() if _holds_later(value)]:
        say(f"note: Step {step.task} is shown without {', '.join(unknown)}, which the run decides.")
    context = Context.read(step.site, os.environ)
    _preflight.check_reachable(context)
    known = {name: value for name, value in arguments.items() if name not in unknown}
    key = derive_key("train", "", step.task)
    request = _request.build(known, context, key=key, run_id="RUN-ID", code=step.code)
    site = context.site

    release = options.trainer and f"v{options.trainer.lower().lstrip('v')[:3]}"
    if release and release not in schema.RELEASES:
        fix = choices(options.trainer, schema.RELEASES)
        raise UsageError(f"There is no Trainer {options.trainer!r}.", fix=fix)
    found = schema.RELEASES[release] if release else schema.NEWEST
    try:
        api = None if release else target.api(site)
    except UsageError as error:
        api = None
        if request.kind == "TrainJob":
            say(
                f"note: This is for Trainer {found.release}; --trainer names another. "
                f"{error.message}"
            )
    if api:
        cluster = Cluster(api, request.kind)
        cluster.find_kind()
        cluster.find_kueue()
        with ignoring(403):
            cluster.look_up(request)
        cluster.find_default_queue(request)
        facts, objects = cluster.facts, cluster.objects(request, f"{key}-0")
    else:
        kind = kinds.of(request.documents[0]) if request.documents else None
        facts = Facts(found)
        objects = jobs.build(kind or kinds.named(request.kind)[0], request, facts, f"{key}-0")
    for finding in fit.dropped_grace(request, facts) if request.kind == "TrainJob" else ():
        say(f"warning: {finding}")
    for each in objects:
        if (namespace := api.namespace if api else site.namespace) and each["kind"] != CLUSTER_WIDE:
            each["metadata"]["namespace"] = namespace
    return objects


def _holds_later(value: Any) -> bool:
    leaves: list[Any] = []
    params.map_leaves(value, leaves.append)
    return any(leaf is LATER for leaf in leaves)
