"""Adds our labels, storage and exit hook to the pod templates of a user's manifest."""

import os
import re
from collections.abc import Sequence

from kfp_trainjob.contract.pod import exit_hook
from kfp_trainjob.launcher.kinds import job_labels, pod_template
from kfp_trainjob.launcher.kinds.merge import merge
from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.request import Request

_VOLUME = "kfp-trainjob-storage"


def add_labels(template: Object, request: Request, name: str, *beneath: Object) -> None:
    """Label a template. `beneath` holds the templates that this one is merged over."""
    ours, given = job_labels.of_pods(request, name), dig(template, "metadata")
    theirs = (dig(each, "metadata", part) for each in (template, *beneath) for part in ours)
    if any(job_labels.ISTIO in entries for entries in theirs):
        ours = merge(ours, {part: {job_labels.ISTIO: None} for part in ours})
    found_by = {"labels": {job_labels.KEY: request.key, job_labels.JOB: name}}
    template["metadata"] = merge(merge(ours, given), found_by)


def add_storage(template: Object, container: Object, request: Request) -> None:
    output = pod_template.output(request)
    add_variables(container, output.variables, request)
    if output.mount:
        volumes = template["spec"].setdefault("volumes", [])
        if (volume := volume_for(output.pvc, volumes)) not in volumes:
            volumes.append(volume)
        container.setdefault("volumeMounts", []).append({"name": volume["name"], **output.mount})


def add_variables(container: Object, ours: list[Object], request: Request) -> None:
    """Put our variables first, so that the user's can refer to them.

    The manifest's value of a variable wins, unless the step's `env` or `secret_env` sets it.
    """
    given = {*request.env, *request.placement.secret_env}
    theirs = [entry for entry in container.get("env", []) if entry["name"] not in given]
    taken = {entry["name"] for entry in theirs}
    container["env"] = [*(entry for entry in ours if entry["name"] not in taken), *theirs]


def add_exit_hook(container: Object, request: Request) -> None:
    """Install the exit hook through a program that the command proves the image to have.

    Setting PYTHONPATH in the pod's spec would replace the image's value, which is unknown here.
    """
    command = container.get("command")
    if not request.framework.needs_exit_hook or not command:
        return
    program, arguments = os.path.basename(command[0]), exit_hook.python_arguments()
    if re.fullmatch(r"python[\d.]*", program):
        start = [command[0], *arguments]
    elif command[0] == "torchrun":
        start = ["python3", *arguments]
    elif program in ("sh", "bash"):
        script = 'command -v python3 >/dev/null && exec python3 "$@"; '
        script += f'shift {len(arguments)}; exec "$@"'
        start = [command[0], "-c", pod_template.literal(script), program, *arguments]
    else:
        return
    container["command"] = [*start, *command]


def volume_for(pvc: str, volumes: Sequence[Object]) -> Object:
    """Reuse a writable volume of the PVC: a pod with two volumes of one PVC can hang on start."""
    for volume in volumes:
        source = dig(volume, "persistentVolumeClaim")
        if source.get("claimName") == pvc and not source.get("readOnly"):
            return volume
    return {"name": _VOLUME, "persistentVolumeClaim": {"claimName": pvc}}
