"""The faults in a pod's resources, image and command, which show only once the pod is made."""

import re
from collections.abc import Iterator

from kfp_trainjob.contract.util import quantities
from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.manifests.lint.document import ERROR, WARNING, Document, Remark, Where

# The volumes that each kind's operator adds to its pods.
_RAY = ("shared-mem", "ray-logs", "ray-tls", "ray-token", "gcs-storage")
_MPI = ("mpi-job-config", "mpi-job-kubectl", "ssh-auth")
_ADDED = {"RayJob": _RAY, "RayCluster": _RAY, "MPIJob": _MPI}


def of_pod(document: Document, where: Where, pod: Object) -> Iterator[Remark]:
    if any("/" in name for part in dig(pod, "resources").values() for name in part):
        message = "A pod's own resources hold no GPUs."
        yield document.remark(ERROR, (*where, "resources"), message, "Indent it under a container.")
    volumes = [volume["name"] for volume in pod.get("volumes", [])]
    volumes += _ADDED.get(document.kind, ())
    for index, container in enumerate(pod["containers"]):
        at = (*where, "containers", index)
        if not container.get("image"):
            message, fix = "It is missing.", "Name the image."
            yield document.remark(ERROR, (*at, "image"), message, fix, is_certain=False)
        yield from of_container(document, at, container, "resources")
        for number, mount in enumerate(container.get("volumeMounts", [])):
            if mount["name"] not in volumes and document.kind != "JobSet":
                message, fix = f"The pod has no volume {mount['name']}.", "Add it to volumes."
                name = (*at, "volumeMounts", number, "name")
                yield document.remark(ERROR, name, message, fix, is_certain=False)


def of_container(document: Document, at: Where, container: Object, key: str) -> Iterator[Remark]:
    """`key` is its field for resources."""
    if found := re.search(r"/([A-Z][A-Z_-]+)/", container.get("image", "")):
        message = f"The placeholder {found[1]} is still there."
        yield document.remark(ERROR, (*at, "image"), message, "Put the real value in its place.")
    program = next(iter(container.get("command", [])), "").strip()
    # KubeRay joins the command of a pod's first container into a shell's.
    has_shell = document.kind.startswith("Ray") and at[-1] == 0 and "submitterPodTemplate" not in at
    if " " in program and not has_shell:
        message = "No shell reads it, so all of its first item is taken for the program's name."
        fix, is_certain = "Make each word an item.", not program.startswith("/")
        yield document.remark(ERROR, (*at, "command"), message, fix, is_certain=is_certain)
    limits = dig(container, key, "limits")
    for part in ("requests", "limits"):
        for name, given in dig(container, key, part).items():
            where = (*at, key, part, name)
            amount, limit = quantities.read(given), quantities.read(limits.get(name))
            if amount is None or ("/" in name and amount % 1):
                fix = "Give a whole number." if "/" in name else "Write it as in 500m, 2 or 16Gi."
                yield document.remark(ERROR, where, f"{given} is no amount of it.", fix)
            elif name == "memory" and str(given).endswith("m"):
                message = f"{given} is in thousandths of a byte."
                yield document.remark(WARNING, where, message, f"Write {given[:-1]}Mi.")
            elif amount > limit if limit is not None else "/" in name and name not in limits:
                message = "The request is above its limit, or is for a device and has none."
                yield document.remark(ERROR, where, message, "Give the same under limits.")
