"""The lint rules for PyTorchJob, TFJob and MPIJob."""

from __future__ import annotations

import collections
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from kfp_trainjob.contract.errors import choices
from kfp_trainjob.launcher.finding import Finding, Where
from kfp_trainjob.launcher.kube.objects import Object, dig, main_container
from kfp_trainjob.launcher.lint import commands
from kfp_trainjob.launcher.lint.document import Document

if TYPE_CHECKING:
    from kfp_trainjob.launcher.kinds.training_operator.replica_job import ReplicaJob

Rule = Callable[["ReplicaJob", Document], Iterator[Finding]]
LEADERS = ("master", "chief", "launcher")
# These fields stood directly under `spec` before Training Operator v1.3.
RUN_POLICY = {"cleanPodPolicy", "ttlSecondsAfterFinished", "activeDeadlineSeconds"}
RUN_POLICY |= {"backoffLimit", "schedulingPolicy"}
_RESTARTS = ("Never", "OnFailure", "Always", "ExitCode")


def check(kind: ReplicaJob, document: Document, _: Sequence[Document]) -> Iterator[Finding]:
    top, roles = ("spec", kind.field), document.body["spec"].get(kind.field) or {}
    if faults := [each for name in roles for each in _check_role(kind, document, name)]:
        yield from faults
        return
    present = {name.lower() for name in roles}
    if not roles or (kind.required_role and kind.required_role.lower() not in present):
        yield document.error(top, f"The job has no {kind.role_names[0]}.", "Add that role.")
        return
    if {"chief", "master"} <= present:
        yield document.error(top, "The job has both a Chief and a Master.", "Keep only one.")
    yield from _check_run_policy(kind, document)
    for rule in kind.extra_rules:
        yield from rule(kind, document)


def _container(kind: ReplicaJob, name: str, role: Object) -> tuple[Where, Object]:
    found = main_container(role["template"], kind.container)
    index = role["template"]["spec"]["containers"].index(found)
    return ("spec", kind.field, name, "template", "spec", "containers", index), found


def _check_role(kind: ReplicaJob, document: Document, name: str) -> Iterator[Finding]:
    where, role = ("spec", kind.field, name), document.body["spec"][kind.field][name]
    if name.lower() not in map(str.lower, kind.role_names):
        yield document.error(where, "There is no such role.", choices(name, kind.role_names))
    if (restart := role.get("restartPolicy", "Never")) not in _RESTARTS:
        fix = choices(restart, _RESTARTS)
        yield document.error((*where, "restartPolicy"), f"It is {restart!r}.", fix)
    if not dig(role, "template", "spec").get("containers"):
        fix = "Indent its containers under template and spec."
        yield document.error((*where, "template"), f"The {name} has no container.", fix)
        return
    at, container = _container(kind, name, role)
    if kind.container and container["name"] != kind.container:
        message = f"The {name}'s container must be named {kind.container}, or the job is refused."
        yield document.error((*at, "name"), message, f"Write name: {kind.container}.")
    if name.lower() in LEADERS and role.get("replicas", kind.default_leader_replicas) != 1:
        yield document.error((*where, "replicas"), f"There must be one {name}.", "Set it to 1.")


def _check_run_policy(kind: ReplicaJob, document: Document) -> Iterator[Finding]:
    spec = document.body["spec"]
    policy = {key: spec[key] for key in RUN_POLICY if key in spec} | dig(spec, "runPolicy")
    is_limited = "backoffLimit" in policy or kind.default_backoff_limit
    for name, role in spec[kind.field].items():
        restart = role.get("restartPolicy", kind.default_restart)
        if restart != "Never" and not is_limited:
            message = f"With {restart} and no runPolicy.backoffLimit, a crash restarts for ever."
            fix = "Set spec.runPolicy.backoffLimit, or restartPolicy: Never."
            where: Where = ("spec", kind.field, name, "restartPolicy")
            yield document.warning(where, message, fix, is_auto_fixed=True)
            break
    for role, noun in kind.serving_roles:
        if role in kind.roles(document.body) and policy.get("cleanPodPolicy", "None") == "None":
            message = f"After the job has ended, its {noun} run on and keep their resources."
            where = ("spec",) if "cleanPodPolicy" in spec else ("spec", "runPolicy")
            fix = "Set it to Running."
            yield document.warning((*where, "cleanPodPolicy"), message, fix, is_auto_fixed=True)


def check_torch_commands(kind: ReplicaJob, document: Document) -> Iterator[Finding]:
    spec, nodes = document.body["spec"], kind.nodes(document.body)
    procs, has_master = spec.get("nprocPerNode", ""), "master" in kind.roles(document.body)
    pods: collections.Counter[str] = collections.Counter()  # By the node rank in their command.
    for name, role in spec[kind.field].items():
        pods[commands.fixed_node_rank(_container(kind, name, role)[1])] += role.get("replicas", 1)
    for name, role in spec[kind.field].items():
        at, container = _container(kind, name, role)
        where, rank = (*at, "command"), commands.fixed_node_rank(container)
        if rank and pods[rank] > 1 and "elasticPolicy" not in spec:
            yield document.warning(where, *commands.shared_rank(rank, pods[rank]))
        mismatch = commands.mismatch(container, nodes, is_leader=name.lower() == "master")
        if "elasticPolicy" not in spec:  # With that policy, the operator sets the endpoint.
            mismatch = mismatch or commands.no_endpoint(container, nodes)
        if mismatch:
            yield document.warning(where, *mismatch)
        if not commands.is_plain_python(container):
            continue
        if procs.isdecimal() and int(procs) > 1:
            message = f"WORLD_SIZE counts {procs} processes per pod, and plain python starts one."
        elif nodes < 2:
            continue
        elif has_master:
            message = "Plain python gets RANK and WORLD_SIZE here, but no LOCAL_RANK."
        else:
            message = "Without a Master, plain python gets no RANK or WORLD_SIZE, and trains alone."
        yield document.warning(where, message, "Start it with torchrun.")
        return


def check_mpi_launcher(kind: ReplicaJob, document: Document) -> Iterator[Finding]:
    spec = document.body["spec"]
    name = next(name for name in spec[kind.field] if name.lower() == "launcher")
    at, container = _container(kind, name, spec[kind.field][name])
    if commands.lacks_mpirun(container):
        yield document.warning((*at, "command"), *commands.WITHOUT_MPIRUN)
    line = commands.line(container)
    hosts = kind.nodes(document.body) + spec.get("runLauncherAsWorker", False)
    slots = hosts * spec.get("slotsPerWorker", 1)
    calls = re.findall(r"\bmpi(?:run|exec)\b.*", line)
    asked = next(filter(None, (re.search(r" --?np? +(\d{1,9})", call) for call in calls)), None)
    if asked and slots and int(asked[1]) > slots and "oversubscribe" not in line.lower():
        message = f"mpirun asks for {asked[1]} processes, and the workers have {slots} slots."
        fix = "Lower -np, or raise replicas or slotsPerWorker."
        # The command may name hosts of its own, and other MPIs oversubscribe by default.
        yield document.error((*at, "command"), message, fix, is_certain=False)
