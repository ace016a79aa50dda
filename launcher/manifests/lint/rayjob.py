"""The faults of a RayJob and a RayCluster."""

import math
import re
from collections.abc import Iterator

import yaml

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher.kinds import job_labels
from kfp_trainjob.launcher.kinds.base import main_container
from kfp_trainjob.launcher.kinds.rayjob import head_image
from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.manifests import migrate
from kfp_trainjob.launcher.manifests.lint.document import (
    ERROR,
    WARNING,
    Document,
    Remark,
    Where,
    check_limits,
)


def check(document: Document) -> Iterator[Remark]:
    spec = document.body["spec"]
    if document.kind == "RayCluster":
        yield from _of_pods(document, ("spec",), spec, {})
    if document.kind == "RayJob":
        yield from _of_job(document, spec)
        yield from _of_pods(document, ("spec", "rayClusterSpec"), dig(spec, "rayClusterSpec"), spec)


def _of_job(document: Document, spec: Object) -> Iterator[Remark]:
    def remark(level: str, field: str, message: str, fix: str, **flags: bool) -> Remark:
        return document.remark(level, ("spec", field), message, fix, **flags)

    is_own = "clusterSelector" not in spec
    submits = main_container(dig(spec, "submitterPodTemplate")).keys() & {"command", "args"}
    if not (spec.get("entrypoint") or submits or spec.get("submissionMode") == "InteractiveMode"):
        yield remark(ERROR, "entrypoint", "The job has nothing to run.", "Add it.")
    if is_own and "rayClusterSpec" not in spec:
        yield remark(
            ERROR, "rayClusterSpec", "It has no cluster.", "Add one, or a clusterSelector."
        )
    if not is_own and (spec.get("suspend") or spec.get("backoffLimit")):
        message = "On an existing cluster, KubeRay refuses suspend and backoffLimit."
        yield remark(ERROR, "clusterSelector", message, "Remove those.")
    if is_own and not spec.get("shutdownAfterJobFinishes") and "deletionStrategy" not in spec:
        field, fix = "shutdownAfterJobFinishes", "Set it to true."
        needs_it = spec.get("suspend") or spec.get("ttlSecondsAfterFinished")
        if needs_it or job_labels.queue_of(document.body):
            yield remark(
                ERROR, field, "A job that is suspended, queued or has a TTL needs it.", fix
            )
        else:
            yield remark(WARNING, field, "The cluster is never shut down.", fix, is_mended=True)
    try:
        check_limits(spec.get("runtimeEnvYAML", ""), "runtimeEnvYAML")
        is_valid = isinstance(migrate.runtime_env(spec), dict)
    except UsageError as error:
        is_valid = True
        yield remark(ERROR, "runtimeEnvYAML", error.message, "Write its values out.")
    except (yaml.YAMLError, RecursionError, ValueError):
        is_valid = False
    if not is_valid:
        yield remark(ERROR, "runtimeEnvYAML", "It is not a YAML block.", "Check its indentation.")


def _of_pods(document: Document, where: Where, cluster: Object, job: Object) -> Iterator[Remark]:
    templates: dict[Where, Object] = {}
    if head := cluster.get("headGroupSpec"):
        templates[(*where, "headGroupSpec", "template")] = head["template"]
    for index, group in enumerate(cluster.get("workerGroupSpecs", [])):
        templates[(*where, "workerGroupSpecs", index, "template")] = group["template"]
        if group.get("minReplicas", 0) > group.get("maxReplicas", math.inf):
            at: Where = (*where, "workerGroupSpecs", index, "minReplicas")
            yield document.remark(ERROR, at, "It is above maxReplicas.", "Lower it.")
    if "submitterPodTemplate" in job:
        templates["spec", "submitterPodTemplate"] = job["submitterPodTemplate"]

    wanted, source = _version(f"ray:{cluster.get('rayVersion')}"), "rayVersion"
    for at, template in templates.items():
        if not main_container(template):
            yield document.remark(ERROR, at, "It has no container.", "Indent one under spec.")
        elif version := _version(main_container(template).get("image", "")):
            if not wanted:
                wanted, source = version, "the head"
            elif version != wanted:
                # A worker cannot join a head of another version. A submitter may get by.
                of_head = _version(head_image(cluster)) or version
                level = ERROR if "workerGroupSpecs" in at and version != of_head else WARNING
                message = f"It has Ray {version}, and {source} has {wanted}."
                yield document.remark(
                    level,
                    (*at, "spec", "containers", 0, "image"),
                    message,
                    "Use one version throughout.",
                )


def _version(image: str) -> str:
    """Of Ray's own images. Another one's tag is its owner's."""
    found = re.search(r"(?:^|/)ray(?:-ml|-llm)?:(\d+\.\d+\.\d+)", image)
    return found[1] if found else ""
