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
