"""Kubeflow Trainer's TrainJob: its manifest, its state and its pods."""

from collections.abc import Iterator, Mapping
from typing import Any

from kfp_trainjob.contract import env
from kfp_trainjob.contract.catalog import framework_of
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.launcher import frameworks
from kfp_trainjob.launcher.frameworks import Framework
from kfp_trainjob.launcher.kinds import job_labels, jobset, pod_template, trainjob_overrides
from kfp_trainjob.launcher.kinds.base import ClusterFacts, Kind, main_container
from kfp_trainjob.launcher.kinds.merge import merge
from kfp_trainjob.launcher.kinds.trainjob_overrides import GRACE, Layer
from kfp_trainjob.launcher.kube.objects import Object, Resource, dig
from kfp_trainjob.launcher.monitor.pod_status import Pod
from kfp_trainjob.launcher.request import GRACE_SECONDS, Request

JOBS = Resource("trainer.kubeflow.org/v1alpha1", "trainjobs")
CONTAINER = "node"  # Also the name of the trainer's replicated job.
LAUNCHER = "launcher"  # The trainer's job under MPI, where `node` holds the workers.
_KUBERNETES_GRACE_SECONDS = 30
_TORCHTUNE_OUTPUT = "/workspace/output"
_OMITTED = ("args", "command", "env", "value", "readOnly", "subPath", "volumes", "volumeMounts")
_FREE_FORM = ("labels", "annotations", "nodeSelector")


class TrainJob(Kind):
    name, resource, succeeded = "TrainJob", JOBS, "Complete"
    product, controller = "Kubeflow Trainer v2", "the Trainer and JobSet controllers"
    pod_label = jobset.JobSet.pod_label
    deletion = "Background"  # Trainer makes a job's children again for as long as the job exists.
    has_runtime = completes_torchtune = True

    def framework_for(self, runtime: str) -> Framework:
        return frameworks.get(framework_of(self.name, runtime))

    def image_role(self, framework: Framework, *, is_torchtune: bool = False) -> str:
        return framework.image_role if framework is frameworks.TORCH and not is_torchtune else ""

    def spec(self, request: Request, name: str, facts: ClusterFacts) -> Object:
        placement, schema, grace = request.placement, facts.schema, request.grace_period
        own = dig(runtime_jobs(facts.runtime), CONTAINER, "spec", "template", "spec").get(GRACE)
        may_be_queued = facts.has_kueue or facts.queues(request)
        if not grace and own is None and GRACE in schema.pod_fields and not may_be_queued:
            grace = GRACE_SECONDS
        layers = _layers(request, name, facts, 0 if grace == own else grace)
        _keep_tolerations(layers[0], facts.runtime)
        if facts.queues(request):
            layers = _without_grace(layers)
        grace = layers[0][CONTAINER]["spec"].get(
            GRACE, _KUBERNETES_GRACE_SECONDS if own is None else own
        )
        reference = {"apiGroup": JOBS.group, "kind": facts.runtime_kind, "name": placement.runtime}
        spec: Object = {"runtimeRef": reference, "trainer": _trainer(request, grace, facts)}
        if placement.initializers:
            spec["initializer"] = {k: _initializer(v) for k, v in placement.initializers.items()}
        # Volcano reads its queue on the JobSet.
        return spec | trainjob_overrides.write(
            schema, layers, job_labels.of_children(request), "patch"
        )

    def finished(self, job: Object) -> Object:
        return {**job, "spec": _without_empties(job["spec"])}

    def for_kueue(self, job: Object) -> Object:
        return {**job, "spec": _without_grace(job["spec"])}

    def templates(self, job: Object) -> Iterator[Object]:
        return iter(())  # They are the runtime's.

    def pod_count(self, job: Object) -> int:
        return int(dig(job, "spec", "trainer").get("numNodes", 1))

    def devices(self, job: Object) -> dict[str, str]:
        limits = dig(job, "spec", "trainer", "resourcesPerNode", "limits")
        return {resource: amount for resource, amount in limits.items() if "/" in resource}

    def pod(self, body: Object, job: Object) -> Pod:
        role = dig(body, "metadata", "labels").get(f"{jobset.JOBSET}/replicatedjob-name", CONTAINER)
        names = [container["name"] for container in body["spec"]["containers"]]
        own = next((name for name in (role, CONTAINER) if name in names), names[0])
        if role == LAUNCHER:
            return Pod(body, 0, own, title=role, leads=True)
        return Pod(body, jobset.index_of(body), own, helper="" if role == CONTAINER else role)


def runtime_jobs(runtime: Object) -> dict[str, Object]:
    replicated = dig(runtime, "spec", "template", "spec").get("replicatedJobs") or []
    return {job["name"]: job.get("template") or {} for job in replicated}


def _without_empties(value: Any) -> Any:
    """Kueue writes a job back without them, and Trainer refuses that as a change."""
    if isinstance(value, list):
        return list(map(_without_empties, value))
    if not isinstance(value, dict):
        return value
    return {
        key: item if key in _FREE_FORM else _without_empties(item)
        for key, item in value.items()
        if key not in _OMITTED or item
    }


def _without_grace(value: Any) -> Any:
    """Kueue up to v0.19 drops this field as it admits a job, which JobSet then refuses."""
    if isinstance(value, dict):
        return {key: _without_grace(item) for key, item in value.items() if key != GRACE}
    return list(map(_without_grace, value)) if isinstance(value, list) else value


def tied_to_lease(name: str, template_of_job: Object) -> Object:
    """Return the change that keeps a pod from starting once the job's ConfigMap has gone.

    When a lease runs out, Trainer makes the JobSet again for as long as the deletion takes.
    """
    container = main_container(dig(template_of_job, "spec", "template"), CONTAINER).get(
        "name", CONTAINER
    )
    volume = "kfp-trainjob-job"
    mounts = [{"name": volume, "mountPath": env.JOB_MOUNT}]
    volumes = [{"name": volume, "configMap": {"name": name}}]
    return {
        "spec": {"volumes": volumes, "containers": [{"name": container, "volumeMounts": mounts}]}
    }


def _keep_tolerations(layer: Layer, runtime: Object) -> None:
    """A job's list replaces its runtime's."""
    for job, changes in layer.items():
        theirs = dig(runtime_jobs(runtime), job, "spec", "template", "spec").get("tolerations", [])
        if ours := changes["spec"].get("tolerations"):
            both = [*theirs, *(each for each in ours if each not in theirs)]
            layer[job] = {**changes, "spec": {**changes["spec"], "tolerations": both}}


def _trainer(request: Request, grace: int, facts: ClusterFacts) -> Object:
    # A runtime that cannot be read may have GPUs.
    others = [facts.runtime.get("spec", "gpu"), request.resources]
    trainer: Object = {
        "command": pod_template.COMMAND,
        # Set even so: a new command would otherwise keep the runtime's arguments.
        "args": [request.spec.mode, env.JOB_MOUNT],
        "env": pod_template.variables(request, grace, others),
        "numNodes": request.num_nodes,
        # Left to Trainer, `cpu: 4` would start four processes.
        "numProcPerNode": request.procs,
    }
    if not request.has_bootstrap:
        trainer["command"], trainer["args"] = (
            request.spec.command,
            [*map(pod_template.literal, request.spec.args)],
        )
        trainer["env"] = pod_template.output(request, _TORCHTUNE_OUTPUT)[0]
        if not request.resources and not request.procs_per_node:  # It counts the runtime's GPUs.
            del trainer["numProcPerNode"]
    if request.spec.image:
        trainer["image"] = request.spec.image
    if request.resources:
        trainer["resourcesPerNode"] = pod_template.exactly(request.resources)
    return trainer


def _initializer(given: Mapping[str, Any]) -> Object:
    fields: Object = {"storageUri": pod_template.literal(given["uri"])}
    if given.get("secret"):
        fields["secretRef"] = {"name": given["secret"]}
    if variables := given.get("env"):
        fields["env"] = [
            {"name": k, "value": pod_template.literal(v)} for k, v in variables.items()
        ]
    return fields


def _sharing(request: Request, facts: ClusterFacts) -> Object:
    """Return the site's group, where Trainer lets a job set one and the runtime names none."""
    group, field = request.placement.group, "securityContext"
    if group is None or facts.assigns_ids or field not in facts.schema.pod_fields:
        return {}
    for job in (CONTAINER, LAUNCHER):
        own = dig(runtime_jobs(facts.runtime), job, "spec", "template", "spec", field)
        if own.keys() & {"fsGroup", "supplementalGroups"}:
            return {}
    return {field: pod_template.sharing(group, has_ssh=request.spec.framework == "mpi")}


def _layers(request: Request, name: str, facts: ClusterFacts, grace: int) -> list[Layer]:
    schema = facts.schema
    shared: Object = {"spec": pod_template.scheduling(request)}
    if schema.has_pod_metadata:
        shared["metadata"] = job_labels.of_pods(request, name)
    volumes, mounts = pod_template.volumes(request, name)
    if not request.has_bootstrap:  # Trainer lets no job choose torchtune's output_dir.
        target = pod_template.output(request, _TORCHTUNE_OUTPUT)[2] or {}
        storage = request.mounts[0].path
        mounts = [each | target if each["mountPath"] == storage else each for each in mounts]
    # The mounts of one change are keyed by volume, so a second mount of it needs a second change.
    rounds: list[dict[str, Object]] = []
    for mount in mounts:
        if all(mount["name"] in taken for taken in rounds):
            rounds.append({})
        next(taken for taken in rounds if mount["name"] not in taken)[mount["name"]] = mount
    first, *others = (
        {"spec": {"containers": [{"name": CONTAINER, "volumeMounts": list(taken.values())}]}}
        for taken in rounds
    )
    if others and schema.override == "podSpecOverrides":
        raise trainjob_overrides.refused(schema, "mount one claim twice (mounts, with the storage)")

    node = merge(merge(shared, first), {"spec": {"volumes": volumes, GRACE: grace or None}})
    node["spec"] |= _sharing(request, facts)
    node = merge(node, request.placement.patch.get("pod") or {})
    if any(c.get("name") == CONTAINER and c.get("env") for c in node["spec"].get("containers", [])):
        raise UsageError(
            f"patch sets env on the container {CONTAINER!r}, which Trainer refuses.",
            fix="Use env or secret_env, or patch spec.trainer.env.",
        )
    jobs = [CONTAINER, *[LAUNCHER] * (request.spec.framework == "mpi")]
    # Trainer runs all of a runtime's jobs, whether or not `initializers` names them.
    helpers = {f"{role}-initializer": shared for role in request.placement.initializers}
    for job, theirs in runtime_jobs(facts.runtime).items():
        if job not in jobs:
            helpers[job] = merge(shared, tied_to_lease(name, theirs))
    return [dict.fromkeys(jobs, node) | helpers, *(dict.fromkeys(jobs, other) for other in others)]
