"""Works out what a container's command line starts."""

import difflib
import itertools
import re
from collections.abc import Iterator

from kfp_trainjob.contract.pod import accelerators
from kfp_trainjob.launcher.kube.objects import Object

_LAUNCHERS = r"\b(torchrun|torch\.distributed\.(run|launch)|accelerate|deepspeed|tune|swift)\b"
_SWITCHES = ("standalone", "m", "module", "no_python", "run_path", "use_env", "virtual_local_rank")
WITHOUT_MPIRUN = (
    "Without mpirun, only the launcher runs the script, and the workers idle.",
    "Put mpirun before it.",
)
_OPTIONS = """
    nnodes nproc_per_node rdzv_backend rdzv_endpoint rdzv_id rdzv_conf max_restarts monitor_interval
    start_method event_log_handler role log_dir redirects tee log_line_prefix_template
    local_ranks_filter duplicate_stdout_filters duplicate_stderr_filters node_rank master_addr
    master_port local_addr logs_specs numa_binding signals_to_handle shutdown_timeout
"""
_ONLY_PRINT = ("h", "help", "print_completion")
# Where it is the program of a command, and not a word in another's.
_CALL = re.compile(
    r"(?:(?:^|[;&|\n]|\s-\w*c\s|\bexec\s)[ \t]*(?:\w+=\S*[ \t]+)*(?:[\w./-]*/)?torchrun"
    r"|-m torch\.distributed\.(?:run|launch))(?![^\s;])([^;&|<>#\n]*)"
)
_SUBSTITUTION = re.compile(r"\$\((?:[^()]|\([^()]*\))*\)|\$\{[^{}]*\}|`[^`]*`")


def line(container: Object) -> str:
    """Return the command line, or "" if the image supplies the command."""
    command = container.get("command") or []
    return " ".join([*command, *container.get("args", [])]) if command else ""


def is_plain_python(container: Object) -> bool:
    text = line(container)
    return bool(re.search(r"(^|[\s/;&])python[\d.]*\s", text)) and not re.search(_LAUNCHERS, text)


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


def misuse(container: Object, *, gets_args: bool) -> tuple[str, str] | None:
    """Return why torchrun would stop at once at this command line, and the fix.

    `gets_args` is for a runtime, to whose command a job may add the script.
    """
    parts = [container.get("command"), container.get("args", [])]
    if not all(isinstance(part, list) for part in parts) or not parts[0]:
        return None
    text = " ".join(str(word) or "''" for part in parts for word in part or [])
    call = _CALL.search(_SUBSTITUTION.sub("$_", text.replace("\\\n", " ")))
    if not call:
        return None
    known, given = [*_OPTIONS.split(), *_SWITCHES, *_ONLY_PRINT], set()
    rest = iter(re.findall(r"""(?:"[^"]*"|'[^']*'|\S)+""", call[1]))
    for word in (each.strip("\"'") for each in rest):
        if word == "--":
            continue
        if not word.startswith("-"):
            if re.fullmatch(r"(.*/)?python[\d.]*", word) and "no_python" not in given:
                message = f"torchrun starts Python itself, and takes {word} for the script."
                return message, f"Remove {word}, or add --no-python."
            return None
        flag, equals, _ = word.partition("=")
        name = flag.lstrip("-").replace("-", "_")
        if "$" in flag or re.fullmatch(r"-[rt].+", word):
            continue
        # argparse takes the beginning of an option's name for the whole.
        meant = name if name in known else next((o for o in known if o.startswith(name)), "")
        if meant in _ONLY_PRINT:
            return None
        if not meant or (len(name) > 1 and not flag.startswith("--")):
            near = difflib.get_close_matches(name, known, 1)
            fix = f"Did you mean '--{near[0]}'?" if near else "Put it after the script."
            return f"torchrun has no option {flag}.", fix
        given.add(meant)
        if not equals and meant not in _SWITCHES:
            next(rest, "")
    if gets_args:
        return None
    return "torchrun is given no script.", "Name the script after torchrun's options."


def no_endpoint(container: Object, nodes: int, *others: Object) -> tuple[str, str] | None:
    """Return what happens to a c10d rendezvous that has no address, and the fix.

    `others` are the containers whose variables this one inherits.
    """
    options, text = torchrun_options(container), line(container)
    if nodes < 2 or options.get("rdzv_backend") != "c10d" or options.get("rdzv_endpoint"):
        return None
    # Trainer completes `tune run`, and a variable may hold further options.
    if re.search(r"PET_RDZV_ENDPOINT|\btune run\b", text) or _has_hidden_options(text):
        return None
    for each in (container, *others):
        names = [variable.get("name") for variable in each.get("env") or []]
        if each.get("envFrom") or "PET_RDZV_ENDPOINT" in names:
            return None
    return (
        f"With --rdzv_backend c10d and no --rdzv_endpoint, each of the {nodes} pods looks for the "
        "others on localhost.",
        "Add --rdzv_endpoint with the first pod's address, or remove --rdzv_backend.",
    )


def _has_hidden_options(text: str) -> bool:
    words = _SUBSTITUTION.sub("$_", text).replace("\\\n", " ").split()
    return any(
        word.lstrip("\"'").startswith("$") and not re.fullmatch(r"-[^=]*", before)
        for before, word in itertools.pairwise(words)
    )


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
        message = f"With --{name} {own[1]}, each of the {nodes} pods waits for the others locally."
        return message, "Remove that option: the operator sets the address."
    procs = re.fullmatch(r"(\d{1,9})", options.get("nproc_per_node", ""))
    resources = container.get("resources") or container.get("resourcesPerNode") or {}
    limits = {name: str(amount) for name, amount in resources.get("limits", {}).items()}
    gpus = accelerators.count_gpus({k: v for k, v in limits.items() if re.fullmatch(r"\d{1,9}", v)})
    if procs and int(procs[1]) > gpus > 0:
        return f"It starts {procs[1]} processes on {gpus} GPUs.", "Start one for each GPU."
    return None
