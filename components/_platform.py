"""Gives a step's own pod its mounts, Secrets and resources, through kfp-kubernetes."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from kfp import dsl

from kfp_trainjob.components import _cluster, _resources, _template
from kfp_trainjob.components._values import LATER
from kfp_trainjob.components.site import Site
from kfp_trainjob.contract import env, quantities, uris
from kfp_trainjob.contract.errors import UsageError

if TYPE_CHECKING:
    from kfp.dsl import PipelineTask

_TEXT = ("String", "str")


def connect(task: "PipelineTask", site: Site, *, waits: bool) -> None:
    from kfp import kubernetes

    storage = uris.parse(site.storage) if site.storage else None
    # The waiting step mounts no claim, so that it never holds one that the job needs.
    if not waits and storage and storage.scheme == "pvc":
        kubernetes.mount_pvc(task, storage.host, storage.mount)
    if waits and (secret := site.api.get("secret")):
        kubernetes.use_secret_as_volume(task, secret, env.API_SECRET_MOUNT)
    if secret := site.s3.get("secret"):
        kubernetes.use_secret_as_env(task, secret, env.S3_SECRET_KEYS, optional=True)
        task.set_env_variable(env.S3_SECRET, secret)
    if site.pull_secrets:
        kubernetes.set_image_pull_secrets(task, list(site.pull_secrets))


def inherit(task: "PipelineTask", site: Site, trained_with: Mapping[str, Any]) -> None:
    """The user's code needs the same data and tokens when it is evaluated. KFP takes constants."""
    from kfp import kubernetes

    names = ("mounts", "secret_env", "pull_secrets")
    constant = {name: found for name in names if (found := constants(trained_with, name))}
    settings = _cluster.combined(vars(site), constant)
    for mount in _cluster.as_mounts(settings["mounts"]):
        if mount.kind == "pvc":
            kubernetes.mount_pvc(task, mount.name, mount.path, mount.sub_path)
        elif mount.sub_path:
            continue  # KFP cannot mount a single key.
        elif mount.kind == "secret":
            kubernetes.use_secret_as_volume(task, mount.name, mount.path)
        else:
            kubernetes.use_config_map_as_volume(task, mount.name, mount.path)
    for variable, source in settings["secret_env"].items():
        secret, _, key = source.partition("/")
        kubernetes.use_secret_as_env(task, secret, {key: variable})
    if extra := settings["pull_secrets"][len(site.pull_secrets) :]:
        kubernetes.set_image_pull_secrets(task, extra)


def constants(settings: Mapping[str, Any], name: str) -> Any:
    """Return those entries of a list or a dict that are constants, in their usual form."""
    given = _template.constant_or_later(settings.get(name))
    if isinstance(given, dict):
        given = {key: value for key, value in given.items() if not _template.has_later(value)}
    elif isinstance(given, list):
        given = [value for value in given if value is not LATER]
    return {} if given is None or given is LATER else _cluster.CHECKS[name](given, name)


def request_resources(task: "PipelineTask", site: Site, given: Mapping[str, Any]) -> None:
    """For the step's own pod, through the few resources that KFP can express."""
    from kfp import kubernetes

    channel = dsl.pipeline_channel.PipelineChannel
    if not isinstance(given, Mapping):
        raise UsageError("resources must be a dict.", fix="Its values may be pipeline parameters.")
    dynamic = {key: value for key, value in given.items() if isinstance(value, channel)}
    for key in (key for key, value in dynamic.items() if value.channel_type not in _TEXT):
        raise UsageError(
            f"resources[{key!r}] is a parameter that is no str, and KFP would read it as empty.",
            fix='Declare it as text, such as gpus: str = "1", which train takes too.',
        )
    resources = _resources.check({**given, **dict.fromkeys(dynamic, LATER)}, "resources")
    resources |= {_resources.GPU if key == "gpu" else key: value for key, value in dynamic.items()}
    task.set_cpu_request(resources.pop("cpu", "500m"))
    memory = resources.pop("memory", None)
    if isinstance(memory, str):
        memory = f"{math.ceil((quantities.read(memory) or 0) / 2**20)}Mi"
    task.set_memory_request("1Gi" if memory is None else memory)
    if memory is not None:
        task.set_memory_limit(memory)
    if len(resources) > 1 or any("/" not in name for name in resources):
        raise UsageError(
            f"A KFP step cannot ask for {' and '.join(resources)}.",
            fix="Keep resources to cpu, memory and one kind of accelerator.",
        )
    for name, amount in resources.items():
        task.set_accelerator_type(name).set_accelerator_limit(amount)
        for toleration in map(dict, site.tolerations):
            seconds = toleration.pop("tolerationSeconds", None)
            kubernetes.add_toleration(task, **toleration, toleration_seconds=seconds)
