"""Whether a job fits the runtime or the RayCluster that it is to run on."""

from collections.abc import Iterator

from kfp_trainjob.contract import uris
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.pod import accelerators
from kfp_trainjob.contract.util.formatting import count, duration
from kfp_trainjob.launcher.kinds import job_labels, trainjob_overrides, trainjob_runtimes
from kfp_trainjob.launcher.kinds.base import ClusterFacts, main_container
from kfp_trainjob.launcher.kinds.trainjob_overrides import GRACE
from kfp_trainjob.launcher.kube.objects import Object, dig
from kfp_trainjob.launcher.preflight import accelerator_use
from kfp_trainjob.launcher.preflight.finding import Finding, Level
from kfp_trainjob.launcher.request import Request


def of_runtime(request: Request, facts: ClusterFacts, *, is_restricted: bool) -> Iterator[Finding]:
    runtime, placement = facts.runtime, request.placement
    title = f"The {facts.runtime_kind} {placement.runtime}"
    faults = list(trainjob_runtimes.faults(runtime, placement.initializers, request.spec.framework))
    policy, image = (
        trainjob_runtimes.gang_policy(runtime),
        trainjob_runtimes.node_container(runtime).get("image"),
    )
    if placement.gang and policy != placement.gang:
        faults.append(f"it has no {placement.gang} pod group, which only a runtime can ask for")
    if request.spec.framework == "mpi" and request.spec.image not in ("", image):
        faults.append(
            f"its workers would keep {image}, as Trainer gives image to the launcher alone"
        )
    mpi = dig(runtime, "spec", "mlPolicy", "mpi")
    sizes_workers = mpi.get("runLauncherAsNode") and facts.schema.has_pod_metadata
    if request.spec.framework == "mpi" and request.gpus and not sizes_workers:
        faults.append("Trainer would give the GPUs to its launcher, and none to its workers")
    held = request.gpus or accelerators.count(accelerator_use.of_runtime(request, facts))
    if not faults and mpi.get("runLauncherAsNode") and request.num_nodes == 1 and held:
        raise UsageError(
            f"{title} makes a worker even for one node, which would hold "
            f"{count(held, 'GPU')} and do nothing.",
            fix='For one node, use a torch runtime, on which DeepSpeed runs too, or kind="MPIJob".',
        )
    if faults:
        raise UsageError(
            f"{title} cannot run this job: {'; '.join(faults)}.",
            fix=f"Choose another runtime. {facts.command('manifests runtime')} prints one.",
        )
    kept = (
        {} if accelerators.count(request.resources) else accelerator_use.of_runtime(request, facts)
    )
    if crowded := accelerator_use.crowding(request.procs_per_node, kept):
        yield crowded
    if is_restricted and not trainjob_runtimes.may_be_restricted(runtime):
        message = f"{title} does not meet Pod Security `restricted`, which this namespace has."
        yield Finding(Level.WARNING, message, f"{facts.command('manifests runtime')} prints one.")
    if policy and not dig(trainjob_runtimes.node_template(runtime), "spec").get("schedulerName"):
        yield Finding(
            Level.WARNING,
            f"{title} has a {policy} pod group and no schedulerName.",
            "Unless the default scheduler has that plugin, its pods start one by one.",
        )
    yield Finding(Level.OK, f"{title} can run it{f', as a {policy} gang' if policy else ''}.")


def asked_grace(request: Request) -> int:
    """Return the grace period that the job itself sets for a TrainJob's pods, or 0."""
    if request.documents:
        layers = trainjob_overrides.read(request.documents[0]["spec"])[0]
        pods = [pod for layer in layers for pod in layer.values()]
    else:
        pods = [{"spec": {GRACE: request.grace_period}}, dig(request.placement.patch, "pod")]
    return int(next(filter(None, (dig(pod, "spec").get(GRACE) for pod in pods[::-1])), 0))


def dropped_grace(request: Request, facts: ClusterFacts) -> Iterator[Finding]:
    """Warn of a TrainJob's grace period that is left out because the job is queued."""
    own = dig(trainjob_runtimes.node_template(facts.runtime), "spec").get(GRACE)
    if facts.queues(request) and asked_grace(request) not in (0, own):
        period = duration(30 if own is None else own)
        message = (
            "grace_period is not sent, since Kueue queues this TrainJob and could not start it "
            f"with one. Its pods get {period} to stop"
            f"{'' if facts.runtime else ', unless the runtime sets another period'}."
        )
        yield Finding(Level.WARNING, message, f"Set {GRACE} in the runtime instead.")


def of_settings(request: Request, facts: ClusterFacts) -> Iterator[Finding]:
    if facts.runtime:
        trainjob_runtimes.check_patch(facts.runtime, dig(request.placement.patch, "pod", "spec"))
    is_queued = facts.has_kueue and facts.queues(request)
    if is_queued and not facts.schema.has_pod_metadata:
        raise UsageError(
            f"Trainer {facts.schema.release} cannot take Kueue's changes to a job beside ours.",
            fix='Upgrade Trainer, use kind="PyTorchJob", or remove queue.',
        )
    if is_queued:
        yield from dropped_grace(request, facts)
    if facts.schema.has_pod_metadata:
        return
    lost = [name for name in ("labels", "annotations") if getattr(request.placement, name)]
    own = dig(trainjob_runtimes.node_template(facts.runtime), "metadata")
    if job_labels.ISTIO not in {**dig(own, "labels"), **dig(own, "annotations")}:
        lost.append("the switch that turns Istio's sidecar off")
    if lost:
        yield Finding(
            Level.WARNING,
            f"Trainer {facts.schema.release} cannot give pods {' or '.join(lost)}.",
            "If the pods need that, put it in the runtime.",
        )


def of_ray_cluster(request: Request, cluster: Object) -> Iterator[Finding]:
    """A job can add nothing to its pods, so they must reach the storage as they are."""
    storage, title = (
        uris.parse(request.spec.folder),
        f"The RayCluster {cluster['metadata']['name']}",
    )
    head = dig(cluster, "spec", "headGroupSpec", "template")
    volumes = {
        v["name"]: dig(v, "persistentVolumeClaim") for v in dig(head, "spec").get("volumes", [])
    }
    has_claim = any(
        (each["mountPath"].rstrip("/"), volumes.get(each["name"], {}).get("claimName"))
        == (storage.mount, storage.host)
        and not each.get("subPath")
        for each in main_container(head).get("volumeMounts", [])
    )
    if storage.scheme == "pvc" and not has_claim:
        yield Finding(
            Level.WARNING if request.documents else Level.ERROR,
            f"{title} does not mount the claim {storage.host} at {storage.mount}.",
            "Add that to its head and workers, or use S3 with keys that the cluster has.",
        )
    else:
        yield Finding(
            Level.OK, f"{title} is {dig(cluster, 'status').get('state', 'not yet ready')}."
        )
