"""The faults of a PyTorchJob, a TFJob and an MPIJob."""

import collections
import re
from collections.abc import Iterator

from kfp_trainjob.contract.errors import choices
from kfp_trainjob.launcher import kinds
from kfp_trainjob.launcher.kinds.base import main_container
from kfp_trainjob.launcher.kinds.training_operator import MPIJob, PyTorchJob, ReplicaJob
from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.manifests import migrate
from kfp_trainjob.launcher.manifests.lint import commands
from kfp_trainjob.launcher.manifests.lint.document import ERROR, WARNING, Document, Remark, Where

_ROLES = {
    "PyTorchJob": ["Master", "Worker"],
    "TFJob": ["Chief", "Master", "Worker", "PS", "Evaluator"],
    "MPIJob": ["Launcher", "Worker"],
}
_RESTARTS = ("Never", "OnFailure", "Always", "ExitCode")
_ONLY_ONE = ("master", "chief", "launcher")


def check(document: Document) -> Iterator[Remark]:
    kind = kinds.of(document.body)
    if not isinstance(kind, ReplicaJob):
        return
    spec, top = document.body["spec"], ("spec", kind.field)
    roles = spec.get(kind.field) or {}
    if faults := [r for name in roles for r in _of_role(document, kind, name, roles[name])]:
        yield from faults
        return
    named = {name.lower(): name for name in roles}
    if not roles or (kind.name == "MPIJob" and "launcher" not in named):
        yield document.remark(ERROR, top, f"It has no {_ROLES[kind.name][0]}.", "Add that role.")
        return
    if {"chief", "master"} <= named.keys():
        yield document.remark(ERROR, top, "It has both a Chief and a Master.", "Keep one.")
    policy = {key: spec[key] for key in migrate.RUN_POLICY if key in spec} | dig(spec, "runPolicy")
    yield from _of_endings(document, kind, policy)
    if isinstance(kind, PyTorchJob):
        yield from _of_torch(document, kind)
    if isinstance(kind, MPIJob):
        yield from _of_launcher(document, kind, named["launcher"])


def _container(kind: ReplicaJob, name: str, role: Object) -> tuple[Where, Object]:
    found = main_container(role["template"], kind.container)
    index = role["template"]["spec"]["containers"].index(found)
    return ("spec", kind.field, name, "template", "spec", "containers", index), found


def _of_role(document: Document, kind: ReplicaJob, name: str, role: Object) -> Iterator[Remark]:
    where = ("spec", kind.field, name)
    if name.lower() not in map(str.lower, _ROLES[kind.name]):
        yield document.remark(
            ERROR, where, "There is no such role.", choices(name, _ROLES[kind.name])
        )
    if (restart := role.get("restartPolicy", "Never")) not in _RESTARTS:
        fix = choices(restart, _RESTARTS)
        yield document.remark(ERROR, (*where, "restartPolicy"), f"It is {restart!r}.", fix)
    if not dig(role, "template", "spec").get("containers"):
        fix = "Indent its containers under template and spec."
        yield document.remark(ERROR, (*where, "template"), f"The {name} has no container.", fix)
        return
    at, container = _container(kind, name, role)
    if kind.container and container["name"] != kind.container:
        message = f"The {name}'s container must be named {kind.container}, or the job is refused."
        yield document.remark(ERROR, (*at, "name"), message, f"Write name: {kind.container}.")
    # Only PyTorchJob's webhook wants it spelt out.
    if name.lower() in _ONLY_ONE and role.get("replicas", int(kind.name != "PyTorchJob")) != 1:
        yield document.remark(
            ERROR, (*where, "replicas"), f"There must be one {name}.", "Write replicas: 1."
        )


def _of_endings(document: Document, kind: ReplicaJob, policy: Object) -> Iterator[Remark]:
    roles = document.body["spec"][kind.field]
    for name, role in roles.items():
        restart = role.get("restartPolicy", kind.default_restart)
        is_limited = "backoffLimit" in policy or kind.resource.api_version.endswith("v2beta1")
        if restart != "Never" and not is_limited:
            message = f"With {restart} and no runPolicy.backoffLimit, a crash restarts for ever."
            fix = "Set spec.runPolicy.backoffLimit, or restartPolicy: Never."
            yield document.remark(
                WARNING, ("spec", kind.field, name, "restartPolicy"), message, fix, is_mended=True
            )
            break
    serves = kind.name == "MPIJob" or "ps" in map(str.lower, roles)
    if serves and policy.get("cleanPodPolicy", "None") == "None":
        who = "workers" if kind.name == "MPIJob" else "parameter servers"
        message = f"After the job has ended, its {who} run on and keep their resources."
        is_old = "cleanPodPolicy" in document.body["spec"]
        where = ("spec", *["runPolicy"] * (not is_old), "cleanPodPolicy")
        yield document.remark(WARNING, where, message, "Set it to Running.", is_mended=True)


def _of_torch(document: Document, kind: PyTorchJob) -> Iterator[Remark]:
    spec = document.body["spec"]
    procs, has_master = spec.get("nprocPerNode", ""), "master" in kind.roles(document.body)
    claims: collections.Counter[str] = collections.Counter()
    for name, role in spec[kind.field].items():
        claims[commands.fixed_node_rank(_container(kind, name, role)[1])] += role.get("replicas", 1)
    for name, role in spec[kind.field].items():
        at, container = _container(kind, name, role)
        rank, leads = commands.fixed_node_rank(container), name.lower() == "master"
        if rank and claims[rank] > 1 and "elasticPolicy" not in spec:
            yield document.remark(
                WARNING, (*at, "command"), *commands.same_rank(rank, claims[rank])
            )
        odd = commands.disagreement(container, kind.nodes(document.body), leads=leads)
        if "elasticPolicy" not in spec:  # With one, the operator sets the endpoint.
            odd = odd or commands.no_endpoint(container, kind.nodes(document.body))
        if odd:
            yield document.remark(WARNING, (*at, "command"), *odd)
        if not commands.is_plain_python(container):
            continue
        if procs.isdecimal() and int(procs) > 1:
            message = (
                f"WORLD_SIZE counts {procs} processes in each pod, and plain python starts one."
            )
        elif kind.nodes(document.body) < 2:
            continue
        elif has_master:
            message = "Plain python gets RANK and WORLD_SIZE here, but no LOCAL_RANK."
        else:
            message = "Without a Master, plain python gets no RANK or WORLD_SIZE, and trains alone."
        yield document.remark(WARNING, (*at, "command"), message, "Start it with torchrun.")
        return


def _of_launcher(document: Document, kind: MPIJob, name: str) -> Iterator[Remark]:
    spec = document.body["spec"]
    at, container = _container(kind, name, spec[kind.field][name])
    if commands.lacks_mpirun(container):
        message = "Without mpirun, only the launcher runs the script, and the workers idle."
        yield document.remark(WARNING, (*at, "command"), message, "Put mpirun before it.")
    line, slots = (
        commands.line(container),
        (kind.nodes(document.body) + spec.get("runLauncherAsWorker", False))
        * spec.get("slotsPerWorker", 1),
    )
    calls = re.findall(r"\bmpi(?:run|exec)\b.*", line)
    asked = next(filter(None, (re.search(r" --?np? +(\d{1,9})", call) for call in calls)), None)
    if asked and slots and int(asked[1]) > slots and "oversubscribe" not in line.lower():
        message = f"mpirun asks for {asked[1]} processes, and the workers have {slots} slots."
        fix = "Lower -np, or raise replicas or slotsPerWorker."
        # The command may bring hosts of its own, and another MPI oversubscribes unasked.
        yield document.remark(ERROR, (*at, "command"), message, fix, is_certain=False)
