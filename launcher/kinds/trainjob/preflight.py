"""Finds a TrainJob's runtime, fits the request to it, and checks that the job can run on it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from kfp_trainjob.contract.errors import UsageError, choices
from kfp_trainjob.contract.pod import accelerators
from kfp_trainjob.contract.util.formatting import count, duration
from kfp_trainjob.launcher import frameworks
from kfp_trainjob.launcher.finding import Finding, Level
from kfp_trainjob.launcher.kinds import job_labels
from kfp_trainjob.launcher.kinds.base import ClusterFacts
from kfp_trainjob.launcher.kinds.trainjob import overrides, runtimes
from kfp_trainjob.launcher.kinds.trainjob.overrides import GRACE, KUBERNETES_GRACE_SECONDS
from kfp_trainjob.launcher.kinds.trainjob.runtimes import CONTAINER, LAUNCHER
from kfp_trainjob.launcher.kinds.trainjob.schemas import Schema
from kfp_trainjob.launcher.kube.errors import ApiError
from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.request import Request

if TYPE_CHECKING:
    from kfp_trainjob.launcher.kube.client import Api


def runtime_name(request: Request) -> str:
    reference = dig(request.documents[0], "spec", "runtimeRef") if request.documents else {}
    return str(reference.get("name", request.placement.runtime))


def runtime_in_manifest(request: Request) -> Object:
    own = (each for each in request.documents if each["kind"] in runtimes.KINDS)
    return next((each for each in own if each["metadata"]["name"] == runtime_name(request)), {})


def list_runtimes(api: Api) -> tuple[list[Object], list[ApiError]]:
    """Return the runtimes that this account can see, and the RBAC denials for the others."""
    found: list[Object] = []
    denials = []
    for kind, resource in runtimes.KINDS.items():
        try:
            found += [{**runtime, "kind": kind} for runtime in api.list(resource)]
        except ApiError as error:
            if error.status != 403:
                raise
            denials.append(error)
    return found, denials


def find_runtime(api: Api, name: str, facts: ClusterFacts) -> None:
    denial = None
    for kind, resource in runtimes.KINDS.items():
        try:
            if found := api.get(resource, name):
                facts.runtime_kind, facts.runtime = kind, found
                return
            if denial:  # It is not cluster-wide, so it can only be the kind that we may not read.
                facts.runtime_kind = runtimes.NAMESPACED
        except ApiError as error:
            if error.status != 403:
                raise
            denial = error
    if denial:
        raise denial
    names = {runtime["metadata"]["name"] for runtime in list_runtimes(api)[0]}
    raise UsageError(
        f"There is no runtime {name!r} in the namespace {api.namespace} or the cluster.",
        fix=f"{choices(name, names)} {facts.command('manifests runtime')} prints one.",
    )


def with_framework(request: Request, runtime: Object) -> Request:
    """Replace an assumed framework with the runtime's. `runtime` is empty if it is unreadable."""
    if not request.has_assumed_framework:
        return request
    if not runtime and runtimes.is_doubtful(name := runtime_name(request)):
        fix = f"Pass framework= to train, as one of {', '.join(frameworks.OF_RUNTIMES)}."
        if request.documents:
            fix = "Put the runtime in the manifest's file, or run it on a cluster that shows it."
        message = f"The runtime {name} cannot be read from here, so its framework is not known."
        raise UsageError(message, fix=fix)
    stated, spec = runtimes.framework(runtime), request.spec
    if request.documents:
        return request.with_framework(stated or spec.framework)
    if stated == spec.framework or stated not in frameworks.OF_RUNTIMES:
        return request
    framework, procs = frameworks.get(stated), request.procs_per_node
    program = spec.command[0] if spec.command else ""
    framework.check(procs_per_node=procs or 1, has_recipe=bool(spec.recipe), program=program)
    if not procs:
        framework.check_devices(request.resources, "resources_per_node")
    # The site's default image was chosen for the assumed framework. `reproduce` reads `launch`.
    image = "" if request.has_default_image else spec.image
    spec = replace(spec, image=image, launch={**spec.launch, "framework": stated})
    return replace(request, spec=spec).with_framework(stated)


def with_devices(request: Request, runtime: Object, schema: Schema) -> Request:
    """Return the request with a process for each accelerator that its runtime adds."""
    if request.procs_per_node or not request.has_bootstrap or accelerators.count(request.resources):
        return request
    devices = _devices(request, runtime, schema, CONTAINER)
    title = f"The runtime {request.placement.runtime}"
    request.framework.check_devices(devices, title)
    total = accelerators.count(devices)
    if not total or not request.framework.is_per_device:
        return request
    own = accelerators.count(_devices(request, runtime, schema, LAUNCHER))
    if _runs_launcher_as_node(runtime) and own != total:
        message = f"{title} gives its workers {total} accelerators each, and its launcher {own}."
        raise UsageError(message, fix="Set gpu in resources_per_node, or procs_per_node.")
    spec = replace(request.spec, resources={**devices, **request.spec.resources})
    return replace(request, procs_per_node=total, spec=spec)


def _devices(request: Request, runtime: Object, schema: Schema, job: str) -> dict[str, str]:
    """Return the runtime's devices that the pods of one of its jobs keep."""
    if request.resources and schema.release < "v2.3":  # The job's resources replace them all.
        return {}
    limits = accelerators.devices(dig(runtimes.node_container(runtime, job), "resources", "limits"))
    return {name: str(amount) for name, amount in limits.items() if amount}


def _runs_launcher_as_node(runtime: Object) -> bool:
    return bool(dig(runtime, "spec", "mlPolicy", "mpi").get("runLauncherAsNode"))


def check_runtime(request: Request, facts: ClusterFacts, schema: Schema) -> Iterator[Finding]:
    runtime, placement = facts.runtime, request.placement
    title = f"The {facts.runtime_kind or runtimes.CLUSTER_WIDE} {placement.runtime}"
    sample = f"{facts.command('manifests runtime')} prints one."
    problems = runtimes.problems(runtime, request.spec.framework)
    gang, own = runtimes.gang_policy(runtime), _devices(request, runtime, schema, CONTAINER)
    container, as_node = runtimes.node_container(runtime), _runs_launcher_as_node(runtime)
    for job in (f"{role}-initializer" for role in placement.initializers):
        if job not in runtimes.jobs(runtime):
            problems.append(f"It has no job {job}, which initializers needs.")
    if placement.gang and gang != placement.gang:
        problems.append(f"It has no {placement.gang} pod group, which only a runtime can ask for.")
    if request.framework is frameworks.MPI:
        if request.spec.image not in ("", image := container.get("image")):
            problems.append(f"Its workers would keep {image}: only the launcher gets image.")
        if request.gpus and not (as_node and schema.has_pod_metadata):
            problems.append("Trainer would give the GPUs to its launcher, and none to its workers.")
    if problems:
        message = f"{title} cannot run this job. {' '.join(problems)}"
        raise UsageError(message, fix=f"Choose another runtime. {sample}")
    gpus = request.gpus or accelerators.count(own)
    if as_node and request.num_nodes == 1 and gpus:
        raise UsageError(
            f"{title} makes a worker even for one node, which would hold "
            f"{count(gpus, 'GPU')} and do nothing.",
            fix='For one node, use a torch runtime, on which DeepSpeed runs too, or kind="MPIJob".',
        )
    kept = {} if accelerators.count(request.resources) else own
    if warning := frameworks.check_oversubscription(request.procs_per_node, kept):
        yield warning
    # Pod Security `restricted` requires this field on every container, so it stands for the rest.
    may_escalate = dig(container, "securityContext").get("allowPrivilegeEscalation") is not False
    if facts.is_restricted and may_escalate:
        message = f"{title} does not meet Pod Security `restricted`, which this namespace enforces."
        yield Finding(Level.WARNING, message, sample)
    if gang and not dig(runtimes.node_template(runtime), "spec").get("schedulerName"):
        fix = "Unless the default scheduler has that plugin, its pods start one by one."
        yield Finding(Level.WARNING, f"{title} has a {gang} pod group and no schedulerName.", fix)
    yield Finding(Level.OK, f"{title} can run it{f', as a {gang} gang' if gang else ''}.")


def requested_grace(request: Request) -> int:
    """Return the grace period that the job itself sets for its pods, or 0."""
    if request.documents:
        layers = overrides.read(request.documents[0]["spec"])[0]
        pods = [pod for layer in layers for pod in layer.values()]
    else:
        pods = [{"spec": {GRACE: request.grace_period}}, dig(request.placement.patch, "pod")]
    return int(next(filter(None, (dig(pod, "spec").get(GRACE) for pod in pods[::-1])), 0))


def dropped_grace(request: Request, facts: ClusterFacts) -> Iterator[Finding]:
    own = dig(runtimes.node_template(facts.runtime), "spec").get(GRACE)
    if facts.is_queued(request) and requested_grace(request) not in (0, own):
        period = duration(KUBERNETES_GRACE_SECONDS if own is None else own)
        unless = "" if facts.runtime else ", unless the runtime sets another period"
        message = (
            "grace_period is not sent, since Kueue queues this TrainJob and could not start it "
            f"with one. Its pods get {period} to stop{unless}."
        )
        yield Finding(Level.WARNING, message, f"Set {GRACE} in the runtime instead.")


def check_settings(request: Request, facts: ClusterFacts, schema: Schema) -> Iterator[Finding]:
    template = runtimes.node_template(facts.runtime)
    if facts.runtime:
        _check_patch(dig(template, "spec"), dig(request.placement.patch, "pod", "spec"))
    is_queued = facts.has_kueue and facts.is_queued(request)
    if is_queued and not schema.has_pod_metadata:
        message = f"Trainer {schema.release} cannot take Kueue's changes to a job beside ours."
        raise UsageError(message, fix='Upgrade Trainer, use kind="PyTorchJob", or remove queue.')
    if is_queued:
        yield from dropped_grace(request, facts)
    if schema.has_pod_metadata:
        return
    lost = [name for name in ("labels", "annotations") if getattr(request.placement, name)]
    own = dig(template, "metadata")
    if job_labels.ISTIO not in {**dig(own, "labels"), **dig(own, "annotations")}:
        lost.append("the switch that turns Istio's sidecar off")
    if lost:
        message = f"Trainer {schema.release} cannot give pods {' or '.join(lost)}."
        yield Finding(Level.WARNING, message, "If the pods need that, put it in the runtime.")


def _check_patch(pod: Object, patch: Object) -> None:
    """Refuse a patch for a container that the runtime lacks, since Trainer cannot add one."""
    for field in ("containers", "initContainers"):
        known = [each["name"] for each in pod.get(field) or []]
        names = [each.get("name") for each in patch.get(field) or []]
        if unknown := [name for name in names if name not in known]:
            message = f"patch names {unknown[0]!r} in {field}, which the runtime lacks."
            raise UsageError(message, fix=choices(unknown[0], known))
