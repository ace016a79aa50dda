"""The lint rules for a TrainJob and for a runtime."""

import re
from collections.abc import Iterator, Sequence

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import choices
from kfp_trainjob.launcher.finding import Finding
from kfp_trainjob.launcher.frameworks import MPI, TORCH
from kfp_trainjob.launcher.kinds.trainjob import overrides, runtimes
from kfp_trainjob.launcher.kinds.trainjob.runtimes import CONTAINER, KINDS
from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.lint import commands, containers
from kfp_trainjob.launcher.lint.document import Document, LintRules

_MANAGER = re.compile(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[-\w/.~%!$&'()*+,;=:]+")


def _check_runtime(document: Document, _: Sequence[Document]) -> Iterator[Finding]:
    for fault in runtimes.faults(document.body):
        yield document.error(fault.where, fault.message, fault.fix)


def _check_job(document: Document, documents: Sequence[Document]) -> Iterator[Finding]:
    where, reference = ("spec", "runtimeRef"), dig(document.body, "spec", "runtimeRef")
    name, kind = reference.get("name", ""), reference.get("kind", runtimes.CLUSTER_WIDE)
    own = (each.body for each in documents if each.kind in KINDS)
    runtime = next((each for each in own if dig(each, "metadata").get("name") == name), {})
    if not name:
        yield document.error(where, "It names no runtime.", "Add the runtime's name.")
    if runtime and runtime["kind"] != kind:
        message = f"The runtime in this file is a {runtime['kind']}, where Trainer would not look."
        yield document.error((*where, "kind"), message, f"Write kind: {runtime['kind']}.")
    if kind not in KINDS:
        yield document.error((*where, "kind"), "No such kind exists.", choices(kind, KINDS))
    assumed = "" if runtimes.is_doubtful(name) else runtimes.assumed_framework(name)
    framework = runtimes.ml_policy(runtime) if runtime else assumed
    yield from _check_trainer(document, runtime, framework)
    yield from _check_overrides(document, runtime)


def _check_trainer(document: Document, runtime: Object, framework: str) -> Iterator[Finding]:
    top, trainer = ("spec", "trainer"), dig(document.body, "spec", "trainer")
    where, nodes = (*top, "command"), trainer.get("numNodes", 1)
    yield from containers.check_container(document, top, trainer, "resourcesPerNode")
    if "numNodes" in trainer and (mismatch := commands.mismatch(trainer, nodes)):
        yield document.warning(where, *mismatch)
    if lost := commands.no_endpoint(trainer, nodes, runtimes.node_container(runtime)):
        yield document.warning(where, *lost)
    if (rank := commands.fixed_node_rank(trainer)) and nodes > 1:
        yield document.warning(where, *commands.shared_rank(rank, nodes))
    procs = trainer.get("numProcPerNode")
    is_distributed = nodes > 1 or (isinstance(procs, int) and procs > 1)
    if framework == TORCH.name and is_distributed and commands.is_plain_python(trainer):
        message = "Trainer sets no RANK or WORLD_SIZE, so with plain python each node trains alone."
        yield document.warning(where, message, "Start it with torchrun.")
    if framework == MPI.name and commands.lacks_mpirun(trainer):
        yield document.warning(where, *commands.WITHOUT_MPIRUN)
    for index, variable in enumerate(trainer.get("env", [])):
        if framework == TORCH.name and variable["name"] in env.TORCHRUN_WIRING:
            message = f"Trainer sets {variable['name']} itself, and refuses a job that does."
            yield document.error((*top, "env", index), message, "Remove it.")


def _check_overrides(document: Document, runtime: Object) -> Iterator[Finding]:
    spec = document.body["spec"]
    for index, patch in enumerate(spec.get("runtimePatches", [])):
        if not _MANAGER.fullmatch(manager := patch["manager"]):
            message = f"Trainer refuses the manager {manager}, which has no domain and path."
            at = ("spec", "runtimePatches", index, "manager")
            yield document.error(at, message, "Write it as in example.com/team.")
    where = ("spec", next((field for field in overrides.FIELDS if field in spec), ""))
    for job, changes in (pair for layer in overrides.read(spec)[0] for pair in layer.items()):
        if runtime and job not in runtimes.jobs(runtime):
            yield document.error(where, f"The runtime has no job {job}.", "Correct the name.")
        if overrides.sets_trainer_env(changes):
            message = f"Trainer refuses env for the container {CONTAINER} here."
            yield document.error(where, message, "Move it to spec.trainer.env.")


RUNTIME_RULES = LintRules(_check_runtime, has_partial_pods=True)
JOB_RULES = LintRules(_check_job, has_partial_pods=True, max_name_length=48)
