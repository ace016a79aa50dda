"""Builds the jobs that a pipeline's train steps would create."""

from kfp_trainjob.client import load_pipeline, parameters
from kfp_trainjob.client.target import Target, kubernetes_api
from kfp_trainjob.components._dsl import inspect_pipeline
from kfp_trainjob.components._dsl.task_graph import Values
from kfp_trainjob.components.config.argument_template import has_later
from kfp_trainjob.components.config.arguments.train import TrainArguments
from kfp_trainjob.components.steps.common import build_request, preflight
from kfp_trainjob.components.steps.common.context import Context
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.util.log import logger
from kfp_trainjob.launcher import kinds
from kfp_trainjob.launcher.kinds.base import ClusterFacts
from kfp_trainjob.launcher.kinds.trainjob import schemas
from kfp_trainjob.launcher.kinds.trainjob.adapter import TrainJob
from kfp_trainjob.launcher.kinds.trainjob.runtimes import CLUSTER_WIDE
from kfp_trainjob.launcher.kube.objects import Object
from kfp_trainjob.launcher.manifests import render
from kfp_trainjob.launcher.preflight.checks import ClusterChecks
from kfp_trainjob.launcher.request import derive_key


def of(
    pipeline: str, given: Values, target: Target, storage: str | None, trainer: str | None
) -> list[Object]:
    """With `trainer`, which is a release such as v2.1, no cluster is asked."""
    spec = load_pipeline.load(pipeline, target).pipeline_spec
    objects = []
    for step in inspect_pipeline.steps(spec, parameters.resolve(spec, given)):
        if step.kind == "train":
            context = target.context(step.site, cluster=True, storage=storage)
            objects += _render(step, context, trainer)
    if not objects:
        raise UsageError(f"{pipeline} has no train step.", fix="Name a pipeline with one.")
    return objects


def _render(
    step: inspect_pipeline.PlannedStep, context: Context, trainer: str | None
) -> list[Object]:
    arguments = step.arguments()
    assert isinstance(arguments, TrainArguments)
    if unknown := [name for name, value in arguments.as_dict().items() if has_later(value)]:
        logger.info(
            f"note: Step {step.task} is shown without {', '.join(unknown)}, which the run decides."
        )
    preflight.check_reachable(context)
    known = arguments.without(*unknown)
    key = derive_key("train", "", step.task)
    request = build_request.build(known, context, key=key, run_id="RUN-ID", code=step.code)
    site = context.site

    release = trainer and f"v{trainer.lower().lstrip('v')[:3]}"
    if release and release not in schemas.RELEASES:
        fix = choices(trainer, schemas.RELEASES)
        raise UsageError(f"There is no Trainer {trainer!r}.", fix=fix)
    found = schemas.RELEASES[release] if release else schemas.NEWEST
    trainjob = TrainJob(found)
    kind = kinds.of(request.documents[0]) if request.documents else kinds.get(request.kind)
    kind = trainjob if kind is None or kind.name == trainjob.name else kind
    try:
        api = None if release else kubernetes_api(site)
    except UsageError as error:
        api = None
        if kind is trainjob:
            logger.info(
                f"note: This is for Trainer {found.release}; --trainer names another. "
                f"{error.message}"
            )
    facts = ClusterFacts()
    if api:
        cluster = ClusterChecks(api, request.kind)
        cluster.find_all(request)
        kind, facts = cluster.kind, cluster.facts
    objects = render.build(kind, request, facts, f"{key}-0")
    for finding in kind.dropped_settings(request, facts):
        logger.warning(str(finding))
    for each in objects:
        if (namespace := api.namespace if api else site.namespace) and each["kind"] != CLUSTER_WIDE:
            each["metadata"]["namespace"] = namespace
    return objects
