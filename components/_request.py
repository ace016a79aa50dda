"""Turns the arguments of `train` and the site into the launcher's request."""

from kfp_trainjob.components._checks import Arguments
from kfp_trainjob.components._context import KUBERNETES, Context
from kfp_trainjob.contract.catalog import RECIPES
from kfp_trainjob.contract.job import JobSpec
from kfp_trainjob.launcher.request import Placement, Request

_FOR_THE_NODES = (
    "command",
    "script",
    "function",
    "recipe",
    "args",
    "model",
    "model_args",
    "packages",
)


def build(arguments: Arguments, context: Context, *, key: str, run_id: str, code: bytes) -> Request:
    site, on_cluster = context.site, context.backend == KUBERNETES
    params = arguments.get("params", {})
    if recipe := RECIPES.get(arguments.get("recipe", "")):
        # In full, so that a later release's defaults do not change what a checkpoint means.
        params = recipe.with_defaults(params)
    spec = JobSpec(
        folder=str(context.storage / "checkpoints" / key),
        params=params,
        pip_index=site.pip_index,
        image=arguments.get("image") or (site.images.get("runtime", "") if on_cluster else ""),
        run_id=run_id,
        in_pod=on_cluster,
        **{name: arguments[name] for name in _FOR_THE_NODES if name in arguments},
    )
    placement = Placement(
        runtime=arguments.get("runtime") or site.runtime or Placement.runtime,
        namespace=site.namespace,
        queue=site.queue,
        labels=site.labels,
        tolerations=site.tolerations,
        pull_secrets=site.pull_secrets,
        env={**context.s3_variables(for_pods=True), **site.env},
        s3_secret=site.s3.get("secret", ""),
        lease_seconds=site.lease_seconds,
    )
    return Request(
        key=key,
        spec=spec,
        code=code,
        num_nodes=arguments.get("num_nodes", 1),
        procs_per_node=arguments.get("procs_per_node"),
        resources=arguments.get("resources_per_node", {}),
        env=arguments.get("env", {}),
        placement=placement,
    )
