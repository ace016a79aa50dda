"""Which release of KFP a server is, and which one a compiled pipeline needs.

KFP 2.5 drops a pod setting that it does not know, and later releases refuse the run for it.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from google.protobuf import json_format
from google.protobuf.message import Message
from kfp.components import BaseComponent
from kfp.pipeline_spec.pipeline_spec_pb2 import PipelineDeploymentConfig

from kfp_trainjob.contract.errors import UsageError

Number = tuple[int, int]

_OLDEST = (2, 5)
_STRICT = (2, 14)  # The release that followed 2.5.
_TELL_SITE = "Set kfp_version in the site file to the server's release."


@dataclass(frozen=True, order=True)
class Requirement:
    """A feature of a pipeline, and the first release of KFP that has it."""

    since: Number
    feature: str
    workaround: str = ""
    may_be_dropped: bool = False  # It has its default value.

    def __str__(self) -> str:
        return f"{self.feature} needs KFP {_shown(self.since)}"


_RUN_ID = Requirement(_OLDEST, "a step's run id")
_COLLECTED = Requirement((2, 14), "sweep, like any dsl.Collected,")
# By the message and the field in KFP's schemas.
_FIELDS = {
    "NodeAffinityTerm.node_affinity_json": Requirement((2, 14), "a node affinity given as JSON"),
    "PipelineConfig.workspace": Requirement((2, 15), "a workspace"),
    "ImporterSpec.download_to_workspace": Requirement((2, 15), "an import into the workspace"),
    "ComponentSpec.task_config_passthroughs": Requirement((2, 15), "dsl.TaskConfig"),
    "ConfigMapAsEnv.optional": Requirement(
        (2, 15), "the field optional of a ConfigMap as variables"
    ),
    "SecretAsEnv.optional": Requirement(
        (2, 15),
        "the field optional of a Secret as variables",
        "The site's s3.secret has it only if its name has a dot, or is also a PVC's.",
    ),
    "ParameterSpec.literals": Requirement((2, 16), "a Literal parameter"),
    "PvcMount.sub_path": Requirement((2, 16), "a step's mount of a PVC's folder", _TELL_SITE),
    "KubernetesExecutorConfig.security_context": Requirement((2, 16), "a step's group", _TELL_SITE),
    "CreatePvc.data_source": Requirement((2, 17), "a PVC's data source"),
    "PipelineConfig.active_deadline_seconds": Requirement((2, 17), "a run's deadline"),
    "PipelineConfig.resource_ttl_on_completion": Requirement((2, 17), "a run's TTL"),
    "PipelineConfig.resource_ttl_on_failure": Requirement((2, 17), "a run's TTL"),
    "PipelineConfig.resource_ttl_on_success": Requirement((2, 17), "a run's TTL"),
    "KubernetesExecutorConfig.init_containers": Requirement((2, 18), "an init container"),
}


@dataclass(frozen=True)
class Release:
    name: str
    least: Number
    is_exact: bool = True

    @classmethod
    def read(cls, health: Mapping[str, object]) -> "Release":
        """The images of 2.5 to 2.15 do not know their tag, but from 2.14 on name their store."""
        tag = str(health.get("tag_name") or health.get("apiServerTagName"))
        if found := re.match(r"v?(2)\.(\d+)\b", tag):
            return cls(tag, (int(found[1]), int(found[2])))
        if health.get("pipeline_store") or health.get("pipelineStore"):
            return cls(f"{_shown(_STRICT)} or later", _STRICT, is_exact=False)
        return cls("2.5 or older", (2, 5))


def check(pipeline: BaseComponent, release: Release, declared: Number | None, host: str) -> str:
    """Refuse what the server is known to lack, and return a warning of what it may lack.

    `declared` is the site's `kfp_version`.
    """
    least = release.least if release.is_exact else max(release.least, declared or _STRICT)
    features, ways = _lacked(pipeline, least)
    if not features:
        return ""
    if release.is_exact:
        upgrade = "Otherwise upgrade" if ways and least >= _OLDEST else "Upgrade"
        raise UsageError(
            f"The KFP server at {host} is {release.name}, and {features}.",
            fix=f"{ways} {upgrade} the server.".strip(),
        )
    return f"The server says only that it is {release.name}, and {features}. {ways}".strip()


def check_declared(pipeline: BaseComponent, declared: Number | None) -> None:
    """Refuse what the release in the site's `kfp_version` lacks."""
    if declared is None:
        return
    features, ways = _lacked(pipeline, declared)
    if features:
        ways = ways.replace(_TELL_SITE, "")
        raise UsageError(
            f"The site's kfp_version is {_shown(declared)}, and {features}.",
            fix=f"{ways} Compile for a newer server, and set kfp_version to its release.".strip(),
        )


def _lacked(pipeline: BaseComponent, release: Number) -> tuple[str, str]:
    """Return the features that a release lacks, and the ways to do without them."""
    if release < _OLDEST:  # No setting helps there.
        return str(_RUN_ID), f"KFP {_shown(release)} is not supported."
    lacked = [need for need in needs(pipeline) if need.since > release]
    lacked = [need for need in lacked if release >= _STRICT or not need.may_be_dropped]
    features = "; ".join(dict.fromkeys(map(str, lacked)))
    return features, " ".join(dict.fromkeys(need.workaround for need in lacked if need.workaround))


def needs(pipeline: BaseComponent) -> list[Requirement]:
    spec, platform = pipeline.pipeline_spec, pipeline.platform_spec
    messages = [spec, platform, _parsed(spec.deployment_spec, PipelineDeploymentConfig())]
    if "kubernetes" in platform.platforms:
        from kfp.kubernetes import kubernetes_executor_config_pb2  # It is slow to import.

        for settings in platform.platforms["kubernetes"].deployment_spec.executors.values():
            empty = kubernetes_executor_config_pb2.KubernetesExecutorConfig()
            messages.append(_parsed(settings, empty))
    found = {_RUN_ID, *(need for message in messages for need in _in_fields(message))}
    for component in (spec.root, *spec.components.values()):
        for task in component.dag.tasks.values():
            outputs = spec.components[task.component_ref.name].dag.outputs
            if task.WhichOneof("iterator") and (outputs.parameters or outputs.artifacts):
                found.add(_COLLECTED)
    return sorted(found)


def _parsed(struct: Message, empty: Message) -> Message:
    return json_format.ParseDict(
        json_format.MessageToDict(struct), empty, ignore_unknown_fields=True
    )


def _in_fields(message: Message) -> Iterator[Requirement]:
    for field, value in message.ListFields():
        if need := _FIELDS.get(f"{message.DESCRIPTOR.name}.{field.name}"):
            yield replace(need, may_be_dropped=value is False)
        if field.message_type is None or field.message_type.file.package == "google.protobuf":
            continue
        items = value.values() if isinstance(value, Mapping) else value
        for item in [value] if isinstance(value, Message) else items:
            if isinstance(item, Message) and item.DESCRIPTOR.file.package != "google.protobuf":
                yield from _in_fields(item)


def _shown(number: Number) -> str:
    return ".".join(map(str, number))
