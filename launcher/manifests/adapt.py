"""A user's own manifest, with only our name, labels, storage and exit hook added."""

import copy
import json
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from kfp_trainjob.contract import env, params
from kfp_trainjob.contract.catalog import framework_of
from kfp_trainjob.contract.pod import exit_hook
from kfp_trainjob.launcher.kinds import (
    job_labels,
    pod_template,
    rayjob,
    trainjob,
    trainjob_overrides,
)
from kfp_trainjob.launcher.kinds.base import ClusterFacts, Kind, main_container
from kfp_trainjob.launcher.kinds.merge import merge
from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.manifests import migrate
from kfp_trainjob.launcher.request import Request

_VOLUME = "kfp-trainjob-storage"
_REFERENCES = ("configMap", "configMapRef", "configMapKeyRef")


def adapt(kind: Kind, request: Request, facts: ClusterFacts, name: str) -> list[Object]:
    where = (
        env.OUTPUT_MOUNT if request.spec.output_uri.startswith("pvc:") else request.spec.output_uri
    )

    def expand(leaf: Any) -> Any:
        return leaf.replace(env.OUTPUT_DIR_TOKEN, where) if isinstance(leaf, str) else leaf

    documents = params.map_leaves(list(request.documents), expand)
    job, *beside = (migrate.for_cluster(each, kind, facts.schema) for each in documents)
    _rename_config_maps(job, beside, name)
    ours = job_labels.of_job(request, name)
    own = {part: dig(job, "metadata", part) for part in ("labels", "annotations")}
    job["metadata"] = merge(merge(ours, own), {"labels": {job_labels.KEY: request.key}})
    job["metadata"]["annotations"][job_labels.RUN] = request.spec.run_id

    if isinstance(kind, trainjob.TrainJob):
        _add_to_trainjob(job, request, facts, name)
        _add_exit_hook(job["spec"]["trainer"], request)
    for template in kind.templates(job):
        _label(template, request, name)
        _add_storage(template, main_container(template, kind.container), request)
        _add_exit_hook(main_container(template, kind.container), request)
    if isinstance(kind, rayjob.RayJob):
        _add_to_rayjob(kind, job, request, facts, name)
    return [job, *beside]


def renamed(config_map: str, job: str) -> str:
    return f"{job}-{config_map}"[:253].rstrip("-.")


def _rename_config_maps(job: Object, beside: list[Object], name: str) -> None:
    """So that two runs, or two versions of the file, never share one."""
    references = list(_references(job))
    elsewhere = {reference["name"] for reference in _references(beside)}
    for document in beside:
        old = document["metadata"]["name"]
        own = [reference for reference in references if reference["name"] == old]
        if document["kind"] == "ConfigMap" and own and old not in elsewhere:
            for holder in (document["metadata"], *own):
                holder["name"] = renamed(old, name)


def _references(value: Any) -> Iterator[Object]:
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if key in _REFERENCES and isinstance(item, dict) and "name" in item:
            yield item
        elif isinstance(item, dict | list):
            yield from _references(item)


def _label(template: Object, request: Request, name: str, earlier: Sequence[Object] = ()) -> None:
    ours, given = job_labels.of_pods(request, name), dig(template, "metadata")
    if any(
        job_labels.ISTIO in dig(e, "metadata", part) for e in (template, *earlier) for part in ours
    ):
        ours = merge(ours, {part: {job_labels.ISTIO: None} for part in ours})
    found_by = {"labels": {job_labels.KEY: request.key, job_labels.JOB: name}}
    template["metadata"] = merge(merge(ours, given), found_by)


def _add_storage(template: Object, container: Object, request: Request) -> None:
    variables, claim, mount = pod_template.output(request)
    container["env"] = _with_variables(container.get("env", []), variables, request)
    if mount:
        volumes = template["spec"].setdefault("volumes", [])
        if (volume := _volume_of(claim, volumes)) not in volumes:
            volumes.append(volume)
        container.setdefault("volumeMounts", []).append({"name": volume["name"], **mount})


def _add_exit_hook(container: Object, request: Request) -> None:
    """Starts the command through a program that it shows the image to have.

    A PYTHONPATH in the pod's spec would replace that of the image, which cannot be seen from here.
    """
    command = container.get("command")
    if request.spec.framework != "torch" or not command:
        return
    program = os.path.basename(command[0])
    if re.fullmatch(r"python[\d.]*", program):
        start = [command[0], *exit_hook.python_arguments()]
    elif command[0] == "torchrun":
        start = ["python3", *exit_hook.python_arguments()]
    elif program in ("sh", "bash"):
        arguments = exit_hook.python_arguments()
        script = 'command -v python3 >/dev/null && exec python3 "$@"; '
        script += f'shift {len(arguments)}; exec "$@"'
        start = [command[0], "-c", pod_template.literal(script), program, *arguments]
    else:
        return
    container["command"] = [*start, *command]


def _volume_of(claim: str, volumes: Sequence[Object]) -> Object:
    """Their own, if writable: a pod with one claim as two volumes can hang in the kubelet."""
    for volume in volumes:
        source = dig(volume, "persistentVolumeClaim")
        if source.get("claimName") == claim and not source.get("readOnly"):
            return volume
    return {"name": _VOLUME, "persistentVolumeClaim": {"claimName": claim}}


def _with_variables(own: list[Object], ours: list[Object], request: Request) -> list[Object]:
    """Ours come first, so that theirs can refer to them. Theirs win, unless the step sets one."""
    given = {*request.env, *request.placement.secret_env}
    own = [entry for entry in own if entry["name"] not in given]
    taken = {entry["name"] for entry in own}
    return [*(entry for entry in ours if entry["name"] not in taken), *own]


def _add_to_trainjob(job: Object, request: Request, facts: ClusterFacts, name: str) -> None:
    spec, schema = job["spec"], facts.schema
    variables, claim, mount = pod_template.output(request)
    trainer = spec.setdefault("trainer", {})
    trainer["env"] = _with_variables(trainer.get("env", []), variables, request)

    known = trainjob.runtime_jobs(facts.runtime)
    is_mpi = framework_of("TrainJob", spec["runtimeRef"]["name"]) == "mpi"
    targets = [
        trainjob.CONTAINER,
        *[trainjob.LAUNCHER] * (trainjob.LAUNCHER in known if known else is_mpi),
    ]
    theirs, for_jobset = trainjob_overrides.read(spec)
    layer: trainjob_overrides.Layer = {}
    for target in dict.fromkeys([*targets, *known]):
        earlier = [dig(known, target, "spec", "template"), *(dig(each, target) for each in theirs)]
        changes = layer[target] = trainjob.tied_to_lease(name, dig(known, target))
        if schema.has_pod_metadata:
            _label(changes, request, name, earlier)
        if mount and target in targets:
            volumes = [
                volume for each in earlier for volume in dig(each, "spec").get("volumes", [])
            ]
            volume = _volume_of(claim, volumes if schema.has_pod_metadata else [])
            changes["spec"]["volumes"].append(copy.deepcopy(volume))
            main_container(changes)["volumeMounts"].append({"name": volume["name"], **mount})
    for_jobset = merge(job_labels.of_children(request), for_jobset)
    if schema.has_pod_metadata:  # Theirs stay as they are written.
        added = trainjob_overrides.write(schema, [layer], for_jobset, "manifest")
        managers = {each.get("manager") for each in spec.get(schema.override, [])}
        for entry in added[schema.override]:
            while entry.get("manager") in managers - {None}:
                entry["manager"] += "-own"
        spec |= {
            **added,
            schema.override: [*spec.get(schema.override, []), *added[schema.override]],
        }
    else:
        spec |= trainjob_overrides.write(schema, [*theirs, layer], for_jobset, "manifest")


def _add_to_rayjob(
    kind: rayjob.RayJob, job: Object, request: Request, facts: ClusterFacts, name: str
) -> None:
    spec = job["spec"]
    if spec.get("submissionMode", "K8sJobMode") == "K8sJobMode":
        image = rayjob.head_image(spec.get("rayClusterSpec") or dig(facts.ray_cluster, "spec"))
        if image and "submitterPodTemplate" not in spec:
            spec["submitterPodTemplate"] = kind.submitter(request, name, image)
        if "submitterPodTemplate" in spec:
            _label(spec["submitterPodTemplate"], request, name)
    if "rayClusterSpec" not in spec:
        # Nothing can be mounted there, so the job learns where the cluster has the storage.
        uri = request.spec.output_uri.replace("pvc://", f"{env.PVC_MOUNTS}/", 1)
        values = {**request.env, env.OUTPUT_URI: uri, env.PARAMS: json.dumps(request.spec.params)}
        given = migrate.runtime_env(spec)
        submitter = dig(spec, "submitterPodTemplate")
        if spec.get("submissionMode", "K8sJobMode") == "K8sJobMode":
            values = rayjob.past_the_shell(values, submitter)
        spec["runtimeEnvYAML"] = json.dumps(merge(given, {"env_vars": values}))
