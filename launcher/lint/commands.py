"""Works out what a container's command line starts."""

import re
from collections.abc import Iterator

from kfp_trainjob.contract.pod import accelerators
from kfp_trainjob.launcher.kube.objects import Object

_TORCH_LAUNCHERS = (
    r"\b(torchrun|torch\.distributed\.(run|launch)|accelerate|deepspeed|tune|swift)\b"
)
_SWITCHES = ("standalone", "m", "module", "no_python", "run_path", "use_env", "virtual_local_rank")
WITHOUT_MPIRUN = (
    "Without mpirun, only the launcher runs the script, and the workers idle.",
    "Put mpirun before it.",
)


def line(container: Object) -> str:
    """Return the command line, or "" if the image supplies the command."""
    command = container.get("command") or []
    return " ".join([*command, *container.get("args", [])]) if command else ""


def is_plain_python(container: Object) -> bool:
    text = line(container)
    return bool(re.search(r"(^|[\s/;&])python[\d.]*\s", text)) and not re.search(
        _TORCH_LAUNCHERS, text
    )


def lacks_mpirun(container: Object) -> bool:
    text = line(container)
    # A shell script in the image may call mpirun itself.
    return bool(text) and not re.search(r"\b(mpirun|mpiexec|horovodrun|deepspeed)\b|\.sh\b", text)


def unexpanded(container: Object) -> Iterator[tuple[tuple[str, int], re.Match[str]]]:
    """Yield each $NAME of a command that no shell reads, with its place."""
    parts = {key: container.get(key) for key in ("command", "args")}
    words = {
        (key, index): word
        for key, items in parts.items()
        if isinstance(items, list)
        for index, word in enumerate(items)
        if isinstance(word, str)
    }
    names = [word.rpartition("/")[2] for word in words.values()]
    if not parts["command"] or any(re.fullmatch(r"(ba|da|a|z|k)?sh|-c", name) for name in names):
        return
    for at, word in words.items():
        if found := re.search(r"(?<!\$)\$(?:\{([A-Z][A-Z0-9_]+)\}|([A-Z][A-Z0-9_]+))", word):
            yield at, found


def torchrun_options(container: Object) -> dict[str, str]:
    """Return torchrun's own options, which end where the script begins, spelt with underscores."""
    found = re.search(r"\b(torchrun|torch\.distributed\.(run|launch)|tune run)\s", line(container))
    words = found.string[found.end() :].replace("\\\n", " ").split() if found else []
    options, rest = {}, (word.strip("\"'") for word in words)
    for word in rest:
        if not word.startswith("-"):
            break
        name, equals, value = word.lstrip("-").partition("=")
        name = name.replace("-", "_")
        options[name] = value.strip("\"'") if equals or name in _SWITCHES else next(rest, "")
    return options


def fixed_node_rank(container: Object) -> str:
    """Return the node rank that the command spells out, if its rendezvous goes by that."""
    options = torchrun_options(container)
    is_static = options.get("rdzv_backend", "static") == "static"
    return rank if is_static and (rank := options.get("node_rank", "")).isdecimal() else ""


def shared_rank(rank: str, pods: int) -> tuple[str, str]:
    message = f"{pods} pods have node rank {rank}, so the rendezvous never completes."
    return message, "Remove --node_rank: torchrun reads each pod's own from PET_NODE_RANK."


def mismatch(container: Object, nodes: int, *, is_leader: bool = False) -> tuple[str, str] | None:
    """Return what happens where torchrun's options do not fit the pods, and the fix.

    With `is_leader`, only the first pod runs this command.
    """
    options = torchrun_options(container)
    if "standalone" in options and nodes > 1:
        return f"With --standalone, each of the {nodes} pods trains alone.", "Remove it."
    asked = re.fullmatch(r"(\d{1,9})(?::(\d+))?", options.get("nnodes", ""))
    if asked and (int(asked[1]) > nodes or (not asked[2] and int(asked[1]) != nodes)):
        return f"It has --nnodes {asked[1]} and {nodes} pods, so it hangs.", "Remove that option."
    name = "rdzv_endpoint" if options.get("rdzv_endpoint") else "master_addr"
    own = re.fullmatch(r"(localhost|127(\.\d+){3}|0\.0\.0\.0)(:.*)?", options.get(name, ""))
    if own and nodes > 1 and not is_leader:
        message = (
            f"With --{name} {own[1]}, each of the {nodes} pods looks for the others in itself."
        )
        return message, "Remove that option: the operator sets the address."
    procs = re.fullmatch(r"(\d{1,9})", options.get("nproc_per_node", ""))
    resources = container.get("resources") or container.get("resourcesPerNode") or {}
    limits = {name: str(amount) for name, amount in resources.get("limits", {}).items()}
    gpus = accelerators.count_gpus({k: v for k, v in limits.items() if re.fullmatch(r"\d{1,9}", v)})
    if procs and int(procs[1]) > gpus > 0:
        return f"It starts {procs[1]} processes on {gpus} GPUs.", "Start one for each GPU."
    return None
