"""The lint rules for a RayJob and a RayCluster."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import yaml

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher.finding import Finding, Where
from kfp_trainjob.launcher.kinds import job_labels
from kfp_trainjob.launcher.kinds.rayjob.ray_cluster import head_image, runtime_env
from kfp_trainjob.launcher.kube.objects import Object, dig, main_container
from kfp_trainjob.launcher.lint.document import Document, LintRules, check_limits


def _check_cluster(document: Document, _: Sequence[Document]) -> Iterator[Finding]:
    return _check_ray(document, ("spec",), document.body["spec"], {})


def _check_job(document: Document, _: Sequence[Document]) -> Iterator[Finding]:
    spec = document.body["spec"]
    has_own_cluster = "clusterSelector" not in spec
    submits = main_container(dig(spec, "submitterPodTemplate")).keys() & {"command", "args"}
    if not (spec.get("entrypoint") or submits or spec.get("submissionMode") == "InteractiveMode"):
        yield document.error(("spec", "entrypoint"), "The job has nothing to run.", "Add it.")
    if has_own_cluster and "rayClusterSpec" not in spec:
        fix = "Add one, or a clusterSelector."
        yield document.error(("spec", "rayClusterSpec"), "The job has no cluster.", fix)
    if not has_own_cluster and (spec.get("suspend") or spec.get("backoffLimit")):
        message = "On an existing cluster, KubeRay refuses suspend and backoffLimit."
        yield document.error(("spec", "clusterSelector"), message, "Remove those fields.")
    is_shut_down = spec.get("shutdownAfterJobFinishes") or "deletionStrategy" in spec
    if has_own_cluster and not is_shut_down:
        where, fix = ("spec", "shutdownAfterJobFinishes"), "Set it to true."
        needs_it = spec.get("suspend") or spec.get("ttlSecondsAfterFinished")
        if needs_it or job_labels.queue_of(document.body):
            yield document.error(where, "Suspending, queueing or a TTL requires it.", fix)
        else:
            yield document.warning(where, "The cluster never shuts down.", fix, is_auto_fixed=True)
    where = ("spec", "runtimeEnvYAML")
    try:
        check_limits(spec.get("runtimeEnvYAML", ""), "runtimeEnvYAML")
        is_valid = isinstance(runtime_env(spec), dict)
    except UsageError as error:
        is_valid = True
        yield document.error(where, error.message, "Write its values out.")
    except (yaml.YAMLError, RecursionError, ValueError):
        is_valid = False
    if not is_valid:
        yield document.error(where, "It is not a YAML mapping.", "Check its indentation.")
    yield from _check_ray(document, ("spec", "rayClusterSpec"), dig(spec, "rayClusterSpec"), spec)


def _check_ray(document: Document, where: Where, cluster: Object, job: Object) -> Iterator[Finding]:
    templates: dict[Where, Object] = {}
    if head := cluster.get("headGroupSpec"):
        templates[(*where, "headGroupSpec", "template")] = head["template"]
    for index, group in enumerate(cluster.get("workerGroupSpecs", [])):
        templates[(*where, "workerGroupSpecs", index, "template")] = group["template"]
        if group.get("minReplicas", 0) > group.get("maxReplicas", math.inf):
            at: Where = (*where, "workerGroupSpecs", index, "minReplicas")
            yield document.error(at, "It is above maxReplicas.", "Lower it.")
    if "submitterPodTemplate" in job:
        templates["spec", "submitterPodTemplate"] = job["submitterPodTemplate"]

    wanted, source = _version(f"ray:{cluster.get('rayVersion')}"), "rayVersion"
    for at, template in templates.items():
        if not main_container(template):
            yield document.error(at, "The pod has no container.", "Indent one under spec.")
        elif version := _version(main_container(template).get("image", "")):
            if not wanted:
                wanted, source = version, "the head"
            elif version != wanted:
                # A worker cannot join a head of another version. A submitter may still work.
                of_head = _version(head_image(cluster)) or version
                is_fatal = "workerGroupSpecs" in at and version != of_head
                yield (document.error if is_fatal else document.warning)(
                    (*at, "spec", "containers", 0, "image"),
                    f"The image has Ray {version}, and {source} has {wanted}.",
                    "Use one version throughout.",
                )


def _version(image: str) -> str:
    """Return the version of one of Ray's own images. The tag of any other image says nothing."""
    found = re.search(r"(?:^|/)ray(?:-ml|-llm)?:(\d+\.\d+\.\d+)", image)
    return found[1] if found else ""


CLUSTER_RULES = LintRules(
    _check_cluster,
    added_volumes=("shared-mem", "ray-logs", "ray-tls", "ray-token", "gcs-storage"),
    has_shell=True,
    essential_fields={"workerGroupSpecs": "Here the cluster would have no workers."},
)
JOB_RULES = replace(CLUSTER_RULES, check=_check_job, max_name_length=47)
