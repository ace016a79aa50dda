"""The lint rules for a pod's resources, image and command, which no schema checks."""

import re
from collections.abc import Iterator

from kfp_trainjob.contract.pod import accelerators
from kfp_trainjob.contract.util import quantities
from kfp_trainjob.launcher.finding import Finding, Where
from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.lint.document import Document


def check_pod(document: Document, where: Where, pod: Object) -> Iterator[Finding]:
    if any(accelerators.is_device(n) for part in dig(pod, "resources").values() for n in part):
        message = "GPUs cannot be requested in a pod's own resources."
        yield document.error((*where, "resources"), message, "Indent it under a container.")
    volumes = [volume["name"] for volume in pod.get("volumes", [])]
    added = document.rules.added_volumes
    for index, container in enumerate(pod["containers"]):
        at = (*where, "containers", index)
        if not container.get("image"):
            message, fix = "It is missing.", "Name the image."
            yield document.error((*at, "image"), message, fix, is_certain=False)
        yield from check_container(document, at, container, "resources")
        for number, mount in enumerate(container.get("volumeMounts", [])):
            if added is not None and mount["name"] not in (*volumes, *added):
                message, fix = f"The pod has no volume {mount['name']}.", "Add it to volumes."
                name = (*at, "volumeMounts", number, "name")
                yield document.error(name, message, fix, is_certain=False)


def check_container(document: Document, at: Where, fields: Object, key: str) -> Iterator[Finding]:
    """Check one container. `key` names its field for resources."""
    if found := re.search(r"/([A-Z][A-Z_-]+)/", fields.get("image", "")):
        message = f"The placeholder {found[1]} is still there."
        yield document.error((*at, "image"), message, "Put the real value in its place.")
    program = next(iter(fields.get("command", [])), "").strip()
    # Such an operator gives a shell only to the first container of the pods that it runs.
    has_shell = document.rules.has_shell and at[-1] == 0 and "submitterPodTemplate" not in at
    if " " in program and not has_shell:
        message = "No shell reads it, so all of its first item is taken for the program's name."
        fix, is_certain = "Make each word an item.", not program.startswith("/")
        yield document.error((*at, "command"), message, fix, is_certain=is_certain)
    limits = dig(fields, key, "limits")
    for part in ("requests", "limits"):
        for name, given in dig(fields, key, part).items():
            where = (*at, key, part, name)
            amount, limit = quantities.read(given), quantities.read(limits.get(name))
            is_device = accelerators.is_device(name)
            if amount is None or (is_device and amount % 1):
                fix = "Give an integer." if is_device else "Write it as in 500m, 2 or 16Gi."
                yield document.error(where, f"{given} is not a valid quantity.", fix)
            elif name == "memory" and str(given).endswith("m"):
                message = f"{given} is in thousandths of a byte."
                yield document.warning(where, message, f"Write {given[:-1]}Mi.")
            elif amount > limit if limit is not None else is_device and name not in limits:
                message = "The request is above its limit, or is for a device and has none."
                yield document.error(where, message, "Give the same under limits.")
