"""The faults of a TrainJob and of a runtime."""

import re
from collections.abc import Iterator, Mapping

from kfp_trainjob.contract import env
from kfp_trainjob.contract.catalog import framework_of
from kfp_trainjob.contract.errors import choices
from kfp_trainjob.launcher.kinds import trainjob_overrides, trainjob_runtimes
from kfp_trainjob.launcher.kinds.trainjob import CONTAINER, LAUNCHER, runtime_jobs
from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.manifests.lint import commands, containers
from kfp_trainjob.launcher.manifests.lint.document import ERROR, WARNING, Document, Remark

_JOBS = ("spec", "template", "spec", "replicatedJobs")
_STEPS = ("trainer", "dataset-initializer", "model-initializer")
_MANAGER = re.compile(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[-\w/.~%!$&'()*+,;=:]+")


def runtimes_among(documents: list[Document]) -> dict[str, Object]:
    """Return the first runtime of each name."""
    found = (each.body for each in reversed(documents) if each.kind in trainjob_runtimes.KINDS)
    return {dig(body, "metadata").get("name"): body for body in found}


def check(document: Document, own_runtimes: Mapping[str, Object]) -> Iterator[Remark]:
    if document.kind in trainjob_runtimes.KINDS:
        yield from _of_runtime(document)
    if document.kind == "TrainJob":
        name = dig(document.body, "spec", "runtimeRef").get("name", "")
        yield from _of_job(document, name, own_runtimes.get(name, {}))


def _of_runtime(document: Document) -> Iterator[Remark]:
    jobs = runtime_jobs(document.body)
    expected = LAUNCHER if trainjob_runtimes.framework(document.body) == "mpi" else CONTAINER
    labelled = [
        n
        for n in jobs
        if dig(jobs[n], "metadata", "labels").get(trainjob_runtimes.ANCESTOR) == "trainer"
    ]
    others = [name for name in jobs if not name.endswith("initializer")]
    trainer = next(iter(labelled), expected if expected in jobs else next(iter(others), None))
    if trainer is None:
        yield document.remark(
            ERROR, _JOBS, "It has no job that trains.", f"Add one named {expected}."
        )
    for index, (name, job) in enumerate(jobs.items()):
        where = (*_JOBS, index)
        if name == trainer and name != expected and trainjob_runtimes.framework(document.body):
            message = (
                f"The trainer's job must be named {expected}, or its nodes never find each other."
            )
            yield document.remark(ERROR, (*where, "name"), message, f"Write name: {expected}.")
        elif not re.fullmatch(r"[a-z]([-a-z0-9]*[a-z0-9])?", name):
            message = "JobSet refuses that name, and the job then waits for ever."
            yield document.remark(
                ERROR, (*where, "name"), message, "Use lower-case letters and dashes."
            )
        replicas = dig(document.body, *_JOBS)[index].get("replicas", 1)
        if (
            replicas != 1
            and dig(job, "metadata", "labels").get(trainjob_runtimes.ANCESTOR) in _STEPS
        ):
            message, fix = (
                f"Trainer refuses {replicas} replicas here.",
                "Write 1, and use numNodes.",
            )
            yield document.remark(ERROR, (*where, "replicas"), message, fix)
        if name != trainer:
            continue
        if not labelled:
            message = "The trainer label is missing, so Trainer ignores a job's image and command."
            fix = f"Add {trainjob_runtimes.ANCESTOR}: trainer."
            yield document.remark(ERROR, (*where, "template", "metadata", "labels"), message, fix)
        own = dig(job, "spec", "template", "spec").get("containers", [])
        if CONTAINER not in [container["name"] for container in own]:
            at = (*where, "template", "spec", "template", "spec", "containers", 0, "name")
            message = (
                f"The trainer's container must be named {CONTAINER}, or Trainer leaves it alone."
            )
            yield document.remark(ERROR, at, message, f"Write name: {CONTAINER}.")


def _of_job(document: Document, name: str, runtime: Object) -> Iterator[Remark]:
    spec, top = document.body["spec"], ("spec", "trainer")
    trainer, reference = dig(spec, "trainer"), dig(spec, "runtimeRef")
    if not name:
        yield document.remark(
            ERROR, ("spec", "runtimeRef"), "It names no runtime.", "Add its name."
        )
    if runtime and runtime["kind"] != reference.get("kind", trainjob_runtimes.CLUSTER_WIDE):
        message = f"The runtime in this file is a {runtime['kind']}, where Trainer would not look."
        yield document.remark(
            ERROR, ("spec", "runtimeRef", "kind"), message, f"Write kind: {runtime['kind']}."
        )
    if runtime:
        framework = trainjob_runtimes.framework(runtime)
    else:
        framework = "" if "flux" in name else framework_of("TrainJob", name)
    if reference.get("kind", trainjob_runtimes.CLUSTER_WIDE) not in trainjob_runtimes.KINDS:
        fix = choices(reference["kind"], trainjob_runtimes.KINDS)
        yield document.remark(ERROR, ("spec", "runtimeRef", "kind"), "There is no such kind.", fix)
    yield from containers.of_container(document, top, trainer, "resourcesPerNode")
    if "numNodes" in trainer and (odd := commands.disagreement(trainer, trainer["numNodes"])):
        yield document.remark(WARNING, (*top, "command"), *odd)
    if odd := commands.no_endpoint(
        trainer, trainer.get("numNodes", 1), trainjob_runtimes.node_container(runtime)
    ):
        yield document.remark(WARNING, (*top, "command"), *odd)
    if (rank := commands.fixed_node_rank(trainer)) and trainer.get("numNodes", 1) > 1:
        yield document.remark(
            WARNING, (*top, "command"), *commands.same_rank(rank, trainer["numNodes"])
        )
    for index, patch in enumerate(spec.get("runtimePatches", [])):
        if not _MANAGER.fullmatch(manager := patch["manager"]):
            message = f"Trainer refuses the manager {manager}, which has no domain and path."
            at = ("spec", "runtimePatches", index, "manager")
            yield document.remark(ERROR, at, message, "Write it as in example.com/team.")
    procs = trainer.get("numProcPerNode")
    is_many = trainer.get("numNodes", 1) > 1 or (isinstance(procs, int) and procs > 1)
    if framework == "torch" and is_many and commands.is_plain_python(trainer):
        message = (
            "Trainer sets no RANK or WORLD_SIZE, so under plain python each node trains alone."
        )
        yield document.remark(WARNING, (*top, "command"), message, "Start it with torchrun.")
    if framework == "mpi" and commands.lacks_mpirun(trainer):
        message = "Without mpirun, only the launcher runs the script, and the workers idle."
        yield document.remark(WARNING, (*top, "command"), message, "Put mpirun before it.")
    for index, variable in enumerate(trainer.get("env", [])):
        if framework == "torch" and variable["name"] in env.TORCHRUN_WIRING:
            message = f"Trainer sets {variable['name']} itself, and refuses a job that does."
            yield document.remark(ERROR, (*top, "env", index), message, "Remove it.")

    where = ("spec", next((field for field in trainjob_overrides.FIELDS if field in spec), ""))
    jobs = runtime_jobs(runtime) if runtime else {}
    for job, changes in (
        pair for layer in trainjob_overrides.read(spec)[0] for pair in layer.items()
    ):
        if runtime and job not in jobs:
            yield document.remark(
                ERROR, where, f"The runtime has no job {job}.", "Correct the name."
            )
        if any(
            c["name"] == CONTAINER and c.get("env")
            for c in dig(changes, "spec").get("containers", [])
        ):
            message = f"Trainer refuses env for the container {CONTAINER} here."
            yield document.remark(ERROR, where, message, "Move it to spec.trainer.env.")
