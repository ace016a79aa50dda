"""The `train` step."""

import datetime
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from kfp import dsl

from kfp_trainjob.components._dsl import bundle_files, bundle_functions, task
from kfp_trainjob.components._dsl.bundle_selection import Selection
from kfp_trainjob.components.config import argument_template, validators
from kfp_trainjob.components.config.site import Site, choose_site
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.secrets import secret_guard
from kfp_trainjob.launcher.lint import document
from kfp_trainjob.launcher.manifests import user_manifest

if TYPE_CHECKING:
    from kfp.dsl import PipelineTask

__all__ = ["train"]


def train_step(
    *,
    arguments: str,
    checkpoint: dsl.Output[dsl.Model],
    report: dsl.Output[dsl.HTML],
    code: str = "",
    site: str = "",
    run_id: str = "",
) -> NamedTuple("Outputs", [("checkpoint_uri", str)]):  # type: ignore[valid-type]
    """Runs a distributed training job and waits for its checkpoint.

    Args:
        arguments: The arguments of train(), as JSON or base64 JSON.
        code: The code to run, as a base64 tar.gz.
        site: The site's settings, as JSON or base64 JSON.
        run_id: The run's id, which keeps a cache from skipping the step.
    """
    inputs = dict(locals())
    from kfp_trainjob.components._steps import run_step

    return run_step("train", inputs, contract=2)


def train(
    *,
    code: str | os.PathLike[str] | Callable[..., Any] | None = None,
    entry: str | None = None,
    include: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    command: Sequence[Any] | str | None = None,
    recipe: str | Callable[..., Any] | None = None,
    manifest: str | os.PathLike[str] | None = None,
    args: Sequence[Any] | str | None = None,
    params: Mapping[str, Any] | None = None,
    model: str | Callable[..., Any] | None = None,
    model_args: Mapping[str, Any] | None = None,
    packages: Sequence[str] | None = None,
    image: str | None = None,
    env: Mapping[str, Any] | None = None,
    kind: str | None = None,
    runtime: str | None = None,
    framework: str | None = None,
    num_nodes: int = 1,
    min_nodes: int | None = None,
    parameter_servers: int | None = None,
    ray_cluster: str | None = None,
    procs_per_node: int | None = None,
    own_launcher: bool | None = None,
    resources_per_node: Mapping[str, Any] | None = None,
    timeout: int | str | datetime.timedelta | None = None,
    startup_timeout: int | str | datetime.timedelta | None = None,
    stall_timeout: int | str | datetime.timedelta | None = None,
    max_restarts: int | None = None,
    warm_start: str | os.PathLike[str] | None = None,
    checkpoint_every: int | str | datetime.timedelta | None = None,
    keep_checkpoints: int | None = None,
    discard: Sequence[str] | None = None,
    grace_period: int | str | datetime.timedelta | None = None,
    keep_job: bool | None = None,
    queue: str | None = None,
    priority: str | None = None,
    gang: str | None = None,
    node_selector: Mapping[str, str] | None = None,
    tolerations: Sequence[Mapping[str, Any]] | None = None,
    affinity: Mapping[str, Any] | None = None,
    service_account: str | None = None,
    pull_secrets: Sequence[str] | None = None,
    mounts: Mapping[str, Any] | None = None,
    secret_env: Mapping[str, str] | None = None,
    labels: Mapping[str, str] | None = None,
    annotations: Mapping[str, str] | None = None,
    initializers: Mapping[str, Any] | None = None,
    patch: Mapping[str, Any] | None = None,
    site: Site | str | os.PathLike[str] | None = None,
) -> "PipelineTask":
    """Adds a step that runs a distributed job, streams its logs, and fails if the job does.

    What the job writes to `$KFP_TRAINJOB_OUTPUT_DIR` becomes the checkpoint. Except in `code`,
    `entry`, `include`, `exclude`, `manifest` and `site`, a parameter or an earlier output may
    stand for any value.

    Args:
        code: A script, a folder or a function. At most 64 KiB, compressed and encoded.
        entry: What to run in a folder: `"train.py"` or `"module:function"`.
        include: Patterns of files in `code` to ship although git ignores them, they are hidden,
            or a link leads out of the folder. They have the syntax of `.gitignore`.
        exclude: Patterns of files in `code` that stay behind. They win over `include`.
        command: A program to run instead, from the image or from `code`.
        recipe: `"fashion-mnist"`, or a function that returns a `Recipe`, or its `"module:name"`.
        manifest: A YAML file with a job of your own, to run as it is.
        args: The command line of the script or command.
        params: Keyword arguments of the function or recipe. Also in `$KFP_TRAINJOB_PARAMS`.
        model: The class that the saved weights belong to, or its `"module:name"`.
        model_args: Keyword arguments to build that class with.
        packages: pip requirements, installed beside the image's or this computer's packages.
        image: The job's image. By default the site's, else the runtime's.
        env: Environment variables. They end up in the YAML, so a secret is refused.
        kind: `TrainJob`, `PyTorchJob`, `TFJob`, `MPIJob` or `RayJob`. By default the site's.
        runtime: The Trainer runtime. By default the site's, else `torch-distributed`.
        framework: `torch`, `mpi`, `jax` or `xgboost`, where the runtime's name does not say.
        num_nodes: Pods on a cluster; processes on a laptop.
        min_nodes: Makes a PyTorchJob elastic: it goes on with as few nodes as this.
        parameter_servers: For a TFJob, which then also has a chief.
        ray_cluster: An existing RayCluster for a RayJob. It is never deleted.
        procs_per_node: By default one for each accelerator, or one.
        own_launcher: The program starts torchrun itself, and so runs once on each node.
        resources_per_node: `gpu`, `cpu`, `memory`, or any Kubernetes resource name.
        timeout: The longest that it may run, such as `"2h"`. Time in a queue does not count.
        startup_timeout: The longest that its pods may take to start. 30 minutes by default.
        stall_timeout: The longest that it may show no progress. By default that only warns.
        max_restarts: Restarts after a preemption, an eviction or a lost node. 2 by default.
        warm_start: A checkpoint, an export or an alias to take the first weights from.
        checkpoint_every: Steps between saves, or a time. `"5m"` by default.
        keep_checkpoints: How many of those saves are kept, beside the best. 3 by default.
        discard: Patterns of files in the job's working folder that are not kept with the
            checkpoint, such as `["data/", "*.tmp"]`.
        grace_period: How long a node may take to save when it is stopped. 2 minutes by default.
        keep_job: Leaves the finished job on the cluster, for inspection.
        queue: A Kueue LocalQueue.
        priority: A Kueue WorkloadPriorityClass.
        gang: `volcano` or `coscheduling`, to start all pods at once.
        node_selector: Labels that a pod's machine must have.
        tolerations: Kubernetes tolerations.
        affinity: A Kubernetes affinity.
        service_account: The pods' account.
        pull_secrets: Secrets for the image's registry.
        mounts: Each path's `pvc://claim/folder`, `configmap://name` or `secret://name`.
        secret_env: Each variable's `"secret/key"`. A local run takes it from the environment.
        labels: For the job and its pods.
        annotations: For the job and its pods.
        initializers: The `dataset` and `model` that the runtime's initializers download.
        patch: Anything else, under `metadata` and `spec` for the job and `pod` for its pods.
        site: A `Site` or a site file. By default the file that `$KFP_TRAINJOB_SITE` names.

    Returns:
        A task with the outputs `checkpoint`, `checkpoint_uri` and `report`.
    """
    return task.create(train_step, prepare(dict(locals())))


def prepare(arguments: dict[str, Any]) -> task.Producer:
    secret_guard.check(arguments)
    code, entry, site = (arguments.pop(name, None) for name in ("code", "entry", "site"))
    selection = Selection.read(arguments.pop("include", None), arguments.pop("exclude", None))
    for name in ("command", "args"):
        arguments[name] = _split(arguments.get(name), name)
    for name, value in arguments.items():
        if isinstance(value, datetime.timedelta):
            arguments[name] = f"{value.total_seconds():f}s"
    # A job cannot read a KFP artifact, and each of ours has its URI beside it.
    source: Any = arguments.get("warm_start")
    if task.producer_of(source) and f"{source.name}_uri" in source.task.outputs:
        arguments["warm_start"] = source.task.outputs[f"{source.name}_uri"]
    files, site = _collect(code, entry, selection, arguments), choose_site(site)
    named = [*site.secret_env, *secret_guard.declared(arguments)]
    secret_guard.check_files(files, named, way_out="Leave the file behind with exclude=")
    return task.Producer(arguments, files, site)


def _collect(
    code: Any, entry: Any, selection: Selection, arguments: dict[str, Any]
) -> bundle_files.Files:
    """Returns the files that travel, and puts what to run among them into `arguments`."""
    files: bundle_files.Files = {}
    if code is None or callable(code):
        if entry is not None:
            raise UsageError("entry names a file in a folder.", fix="Pass the folder as code=.")
        if selection.include:
            raise UsageError("include names files in a folder.", fix="Pass the folder as code=.")
        arguments["function"] = code
    else:
        path = bundle_files.locate(code)
        if path.suffix.lower() in (".yaml", ".yml") and not arguments.get("command"):
            raise UsageError(f"code is {path.name}, which is no program.", fix="Use manifest=.")
        files = bundle_files.from_path(path, selection)
        if entry is not None or all(
            arguments.get(n) is None for n in ("command", "recipe", "manifest")
        ):
            arguments |= bundle_files.entry_point(
                files, path.name if path.is_file() and not entry else entry
            )
    if arguments.get("manifest") is not None:
        path = bundle_files.locate(arguments["manifest"], "manifest")
        text, arguments["manifest"] = document.load(path), path.name
        user_manifest.read(text, path.name)
        files[path.name] = text.encode()
    defined = bundle_functions.collect(arguments, ["function", "recipe", "model"])
    kept = bundle_files.less_excluded(defined, selection)
    for name in ("function", "recipe", "model") if len(kept) < len(defined) else ():
        module = str(argument_template.constant_or_later(arguments.get(name))).partition(":")[0]
        if (file := f"{module.replace('.', '/')}.py") in defined.keys() - kept.keys():
            raise UsageError(f"exclude names {file}, which the job runs.", fix="Take it out there.")
    files = kept | files
    for name in ("recipe", "model"):
        bundle_files.check_defined(files, arguments.get(name), name)
    return files


def _split(line: Any, name: str) -> Any:
    """Splits a command line now, so that a parameter in it stays one word whatever it holds."""
    if not isinstance(line, str):
        return line
    parts = argument_template.REFERENCE.split(line)
    masked = "".join(f"\ue000{i}\ue000" if i % 2 else part for i, part in enumerate(parts))
    return [
        re.sub("\ue000(\\d+)\ue000", lambda match: parts[int(match[1])], word)
        for word in validators.words(masked, name)
    ]
