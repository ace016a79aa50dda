"""What a container's command line starts."""

import re

from kfp_trainjob.launcher.objects import Object

_TORCH_LAUNCHERS = (
    r"\b(torchrun|torch\.distributed\.(run|launch)|accelerate|deepspeed|tune|swift)\b"
)


def line(container: Object) -> str:
    """Empty where it is the image's own, which cannot be seen."""
    command = container.get("command") or []
    return " ".join([*command, *container.get("args", [])]) if command else ""


def is_plain_python(container: Object) -> bool:
    text = line(container)
    return bool(re.search(r"(^|[\s/;&])python[\d.]*\s", text)) and not re.search(
        _TORCH_LAUNCHERS, text
    )


def lacks_mpirun(container: Object) -> bool:
    text = line(container)
    # A script of the image's may well call it.
    return bool(text) and not re.search(r"\b(mpirun|mpiexec|horovodrun|deepspeed)\b|\.sh\b", text)


def disagreement(container: Object, nodes: int) -> tuple[str, str] | None:
    """Between torchrun's options and the number of pods: what happens, and the fix."""
    text = line(container)
    if not re.search(_TORCH_LAUNCHERS, text):
        return None
    if "--standalone" in text and nodes > 1:
        return f"With --standalone, each of the {nodes} pods trains alone.", "Remove it."
    asked = re.search(r"--nnodes[= ](\d+)(?::(\d+))?\s", f"{text} ")
    if asked and (int(asked[1]) > nodes or (not asked[2] and int(asked[1]) != nodes)):
        return f"It has --nnodes {asked[1]} and {nodes} pods, so it hangs.", "Remove that option."
    procs = re.search(r"--nproc[-_]per[-_]node[= ](\d+)", text)
    resources = container.get("resources") or container.get("resourcesPerNode") or {}
    gpus = str(resources.get("limits", {}).get("nvidia.com/gpu", ""))
    if procs and gpus.isdecimal() and int(procs[1]) > int(gpus) > 0:
        return f"It starts {procs[1]} processes on {gpus} GPUs.", "Start one for each GPU."
    return None
