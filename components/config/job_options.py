"""The settings that both `train` and the site take: their checks, and which of the two wins."""

import math
import posixpath
import re
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from kfp_trainjob.components.config import validators
from kfp_trainjob.components.config.validators import LATER, when_known, wrong
from kfp_trainjob.contract import env, params
from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.pod import env_references
from kfp_trainjob.contract.util import durations
from kfp_trainjob.launcher import kinds
from kfp_trainjob.launcher.kinds.merge import merge
from kfp_trainjob.launcher.kinds.pod_template import SCHEDULERS
from kfp_trainjob.launcher.request import Mount

_MOUNT = re.compile(r"(?i:(pvc|configmap|secret))://([^/]+)/*(.*?)/*")
_AFFINITIES = ("nodeAffinity", "podAffinity", "podAntiAffinity")
_OUR_PATHS = (posixpath.dirname(env.JOB_MOUNT), "/dev/shm")


@when_known
def seconds(value: Any, name: str) -> int:
    """A number of seconds, or text such as "1h30m"."""
    amount = value
    if isinstance(value, str):
        is_number = re.fullmatch(r"\d+(\.\d+)?", value.strip())
        amount = float(value) if is_number else durations.read(value)
    if type(amount) not in (int, float) or not 0 <= amount < 2**31:
        raise wrong(name, value, 'Give seconds, or text such as "90m" or "2h30m". 0 is no limit.')
    return math.ceil(float(amount))


@when_known
def _interval(value: Any, name: str) -> Any:
    durations.Interval.read(value, name)
    return value


@when_known
def _annotations(value: Any, name: str) -> dict[str, str]:
    for key in validators.table(value, name):
        if not validators.QUALIFIED_NAME.fullmatch(key):
            raise UsageError(f"{name} has the key {key!r}.", fix='Write it as "example.com/name".')
    return {key: validators.metadata_text(item, f"{name}[{key!r}]") for key, item in value.items()}


@when_known
def _secret_env(value: Any, name: str) -> dict[str, str]:
    sources: dict[str, str] = validators.environment(value, name)
    for variable, source in sources.items():
        if source is LATER:
            continue
        secret, _, key = source.partition("/")
        if not re.fullmatch(validators.DNS_NAME, secret) or not re.fullmatch(r"[-\w.]*", key):
            # Not quoted: it may be the secret itself.
            raise UsageError(
                f"{name}[{variable!r}] does not name a Secret.",
                fix='Write "secret-name/key". The value itself must stay out of the pipeline.',
            )
        sources[variable] = f"{secret}/{key or variable}"
    return sources


@when_known
def _mounts(value: Any, name: str) -> dict[str, Any]:
    checked = {}
    for given, source in validators.table(value, name).items():
        path = "/" + posixpath.normpath(given).lstrip("/")
        if not given.startswith("/") or path == "/" or ":" in path:
            raise UsageError(
                f"{name} has the key {given!r}.",
                fix='Give an absolute path and its source, as in {"/data": "pvc://claim/folder"}.',
            )
        if path in checked or any(f"{path}/".startswith(f"{ours}/") for ours in _OUR_PATHS):
            raise UsageError(f"{name} has {path}, which is in use.", fix="Choose another path.")
        checked[path] = _mount(source, f"{name}[{given!r}]")
    return checked


@when_known
def _mount(value: Any, name: str) -> dict[str, Any]:
    given = {"source": value} if isinstance(value, str) else value
    fields = validators.table(given, name, ("source", "read_only"))
    source = validators.text(fields.get("source"), name)
    if source is not LATER:
        match = _MOUNT.fullmatch(source)
        if (
            not match
            or not re.fullmatch(validators.DNS_NAME, match[2])
            or ".." in match[3].split("/")
        ):
            raise wrong(name, source, "Give pvc://claim/folder, configmap://name or secret://name.")
    return {"source": source, "read_only": validators.switch(fields.get("read_only", False), name)}


def as_mounts(checked: Mapping[str, Mapping[str, Any]]) -> list[Mount]:
    mounts = []
    for path, fields in checked.items():
        match = _MOUNT.fullmatch(fields["source"])
        assert match
        mounts.append(Mount(path, match[1].lower(), match[2], match[3], fields["read_only"]))
    return mounts


@when_known
def initializers(value: Any, name: str) -> dict[str, Any]:
    roles = validators.table(value, name, ("dataset", "model"))
    return {
        role: _initializer(given, f"{name}[{role!r}]") for role, given in roles.items() if given
    }


@when_known
def _initializer(value: Any, name: str) -> dict[str, Any]:
    given = {"uri": value} if isinstance(value, str) else value
    fields = validators.table(given, name, ("uri", "secret", "env"))
    uri = validators.public_text(fields.get("uri"), name)
    if uri is not LATER and not re.match(r"\w+://.", uri):
        raise wrong(name, uri, "Give a URI, such as hf://owner/name or s3://bucket/key.")
    variables = validators.environment(fields.get("env") or {}, f"{name}['env']")
    if variables is not LATER:
        env_references.refuse(
            {k: v for k, v in variables.items() if v is not LATER}, "an initializer"
        )
    return {
        "uri": uri,
        "secret": validators.object_name(fields.get("secret") or "", f"{name}['secret']"),
        "env": variables,
    }


@when_known
def _patch(value: Any, name: str) -> dict[str, Any]:
    parts = validators.table(value, name, ("metadata", "spec", "pod"))
    metadata = validators.table(parts.get("metadata", {}), f"{name}['metadata']")
    if metadata is not LATER and (taken := metadata.keys() - {"labels", "annotations"}):
        raise UsageError(
            f"{name} sets metadata.{min(taken)}, which the step has to choose.",
            fix="Keep to labels and annotations there.",
        )
    validators.table(parts.get("spec", {}), f"{name}['spec']")
    pod = validators.table(parts.get("pod", {}), f"{name}['pod']", ("metadata", "spec"))
    for part, fields in ({} if pod is LATER else pod).items():
        validators.table(fields, f"{name}['pod'][{part!r}]")
        for kind in ("containers", "initContainers") if fields is not LATER else ():
            validators.each(fields.get(kind) or [], f"{kind} in {name}", check=validators.table)
    return dict(parts)


@when_known
def _kind(value: Any, name: str) -> str:
    spelt = {kind.lower(): kind for kind in kinds.names()}
    if (given := validators.text(value, name).strip().lower()) and given not in spelt:
        raise UsageError(f"There is no kind {value!r}.", fix=choices(value, kinds.names()))
    return spelt.get(given, "")


@when_known
def _gang(value: Any, name: str) -> str:
    return str(
        validators.text(value, name) and validators.one_of(value, "gang scheduler", SCHEDULERS)
    )


CHECKS: dict[str, Callable[[Any, str], Any]] = {
    "kind": _kind,
    "gang": _gang,
    "runtime": validators.object_name,
    "queue": validators.object_name,
    "priority": validators.object_name,
    "timeout": seconds,
    "startup_timeout": seconds,
    "stall_timeout": seconds,
    "grace_period": seconds,
    "checkpoint_every": _interval,
    "keep_checkpoints": partial(validators.whole, least=1),
    "max_restarts": partial(validators.whole, least=0, most=1000),
    "keep_job": validators.switch,
    "node_selector": validators.labels,
    "tolerations": validators.tolerations,
    "affinity": partial(validators.table, known=_AFFINITIES),
    "service_account": validators.object_name,
    "pull_secrets": partial(validators.each, check=validators.object_name),
    "mounts": _mounts,
    "secret_env": _secret_env,
    "labels": validators.labels,
    "annotations": _annotations,
    "patch": _patch,
}


def combined(site: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A step's lists and tables add to the site's, and its other values replace the site's."""
    settings = {name: params.plain(site[name], name) for name in CHECKS}
    for name in CHECKS.keys() & arguments.keys():
        default, own = settings[name], arguments[name]
        if name == "patch" and default:
            own = merge(default, own)
        elif isinstance(own, dict):
            own = {**default, **own}
        elif isinstance(own, list):
            own = [*default, *(item for item in own if item not in default)]
        settings[name] = own
    return settings
