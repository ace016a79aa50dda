"""Explains why a job's pods are not all running, from their status and the warning events."""

import re
from collections.abc import Iterator, Sequence

from kfp_trainjob.launcher.kube.objects import Object, condition, dig, timestamp
from kfp_trainjob.launcher.kube.pod_status import MASTER_WAIT_CONTAINER, Pod, last_termination
from kfp_trainjob.launcher.state import Reason

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
_CREATION_FAILURES = (
    "FailedCreate",
    "FailedCreatePod",
    "FailedToCreateHeadPod",
    "FailedToCreateRayCluster",
    "FailedToCreateWorkerPod",
    "JobCreationFailed",
    "PVCCreationFailed",
    "TrainJobResourcesCreationFailed",
)
# The scheduler counts every machine that it ruled out, so the most telling sign comes first.
_UNSCHEDULABLE = [
    (r"Insufficient ([\w./-]*\w)", "too little free {}", "Lower resources_per_node, or wait."),
    (r"Too many pods", "too many pods", "Wait for room."),
    (r"volume node affinity", "a volume in another zone", "Use a volume that they reach."),
    (r"node affinity/selector", "no match for node_selector or affinity", "Check those."),
    (r"pod (anti-)?affinity", "no match for the pod affinity", "Check affinity."),
    (r"untolerated taint", "a taint that the job does not tolerate", "Add it to tolerations."),
    (r"were unschedulable", "a cordon", "Wait until it is lifted."),
]


def explain(
    pods: Sequence[Pod], nodes: int, events: Sequence[Object], controller: str
) -> Reason | None:
    """Return None once all nodes have started. `events` holds the job's warnings, newest first."""
    found = list(_reasons(pods, nodes, events, controller))
    return min(found, key=lambda reason: reason.is_routine, default=None)


def is_gated(pods: Sequence[Pod]) -> bool:
    return any(pod.body["spec"].get("schedulingGates") for pod in pods)


def seen_at(event: Object) -> float:
    last = dig(event, "series").get("lastObservedTime") or event.get("lastTimestamp")
    return timestamp(last or event.get("eventTime") or event["metadata"]["creationTimestamp"])


def invalid(events: Sequence[Object]) -> Reason | None:
    """Find the event with which an operator rejects a job that the API server has admitted."""
    for event in events:
        if event.get("reason") in ("MPIJobFailedValidation", "ValidationError"):
            fix = "Correct what the operator names."
            return Reason("its operator finds it invalid", event.get("message", ""), fix)
    return None


def _reasons(
    pods: Sequence[Pod], nodes: int, events: Sequence[Object], controller: str
) -> Iterator[Reason]:
    has_enough = sum(pod.has_started and not pod.initializer for pod in pods) >= nodes
    for pod in sorted(pods, key=lambda pod: (not pod.initializer, pod.node)):
        if not pod.has_started and not (pod.is_optional and has_enough):
            yield _for_pod(pod, events)
        elif pod.initializer and pod.is_running:
            yield Reason(f"the {pod.initializer} is running", is_routine=True)
    if len({pod.display_name for pod in pods if not pod.initializer}) < nodes:
        refusal = next((e for e in events if e.get("reason") in _CREATION_FAILURES), None)
        cause = f"{'some of the' if pods else 'the'} job's pods have not been created"
        routine = Reason(cause, fix=f"If this lasts, check {controller}.", is_routine=True)
        yield _for_refusal(refusal) if refusal else routine


def _for_refusal(event: Object) -> Reason:
    message = event.get("message", "")
    if quota := re.search(r"(exceeded|failed) quota: ([\w.-]*\w)", message):
        fix = "Lower num_nodes or resources_per_node, or wait for other pods to end."
        if quota[1] == "failed":
            fix = "It needs every pod to state its resources: set them in resources_per_node."
        return Reason(f"the ResourceQuota {quota[2]} does not allow the job's pods", message, fix)
    if re.search(r"violates PodSecurity|security context constraint", message):
        command = f"kfp-trainjob manifests runtime -n {event['metadata'].get('namespace')}"
        fix = f"Use a runtime that complies, such as the one that `{command}` prints."
        return Reason("Pod Security refuses the job's pods", message, fix)
    if account := re.search(r'serviceaccount "(.*?)" not found', message):
        fix = "Create it, or correct service_account."
        return Reason(f"the ServiceAccount {account[1]} does not exist", message, fix)
    fix = "Correct the runtime or the manifest, or what patch sets."
    if event["reason"] == "TrainJobResourcesCreationFailed":
        return Reason("Trainer cannot create the job's JobSet", message, fix)
    if event["reason"] == "JobCreationFailed":
        return Reason("JobSet cannot create one of the job's Jobs", message, fix)
    return Reason("the cluster refuses to create the job's pods", message, "Correct what it names.")


def _for_pod(pod: Pod, events: Sequence[Object]) -> Reason:
    spec, scheduled = pod.body["spec"], condition(pod.body, "PodScheduled")
    if gates := spec.get("schedulingGates"):
        return Reason("a scheduling gate holds the job's pods", ", ".join(g["name"] for g in gates))
    if scheduled.get("status") == "False":
        return _unschedulable(pod, scheduled.get("message", ""), events)
    if not spec.get("nodeName"):
        cause = f"the scheduler {spec.get('schedulerName')} has not placed the job's pods"
        fix = "If this lasts, check that it is running, and its queue or pod group."
        return Reason(cause, fix=fix, is_routine=True)
    warnings = [event for event in events if event["involvedObject"].get("uid") == pod.uid]
    for status in [*pod.init_statuses, pod.status]:
        if reason := _for_container(pod, status, warnings):
            return reason
    for event in warnings:
        if event.get("reason") in ("FailedMount", "FailedAttachVolume"):
            return _for_mount(event.get("message", ""))
        if event.get("reason") == "FailedCreatePodSandBox":
            fix = "Tell an administrator: this is usually the machine's network."
            return Reason("a machine cannot set up the job's pod", event.get("message", ""), fix)
    fix = "A machine that lacks the image can take minutes to pull it."
    return Reason("the job's containers are being created", fix=fix, is_routine=True)


def _unschedulable(pod: Pod, message: str, events: Sequence[Object]) -> Reason:
    if pvc := re.search(r'persistentvolumeclaim "(.*?)" not found', message):
        fix = "Create it in this namespace, or correct its name."
        return Reason(f"the PVC {pvc[1]} does not exist", message, fix)
    if re.search(r"unbound immediate PersistentVolumeClaims|available persistent volumes", message):
        volumes = pod.body["spec"].get("volumes", [])
        pvcs = [dig(volume, "persistentVolumeClaim").get("claimName") for volume in volumes]
        about = [e["message"] for e in events if e["involvedObject"].get("name") in pvcs]
        return Reason(
            f"a PVC is not bound to a volume (the job uses {', '.join(filter(None, pvcs))})",
            " ".join([message, *about[:1]]),
            "Check that its storage class exists and supports its access mode.",
        )
    verdict = message.partition("preemption:")[0]
    signs = [
        (what.format(match[match.lastindex or 0]), fix)
        for pattern, what, fix in _UNSCHEDULABLE
        for match in re.finditer(pattern, verdict)
    ]
    cause = "no machine can take the job's pods"
    if not signs:
        return Reason(cause, message)
    return Reason(f"{cause}: {'; '.join(dict(signs))}", message, signs[0][1])


def _for_container(pod: Pod, status: Object, warnings: Sequence[Object]) -> Reason | None:
    waiting = dig(status, "state", "waiting")
    reason, message = waiting.get("reason", ""), waiting.get("message", "")
    if reason in _PULL_FAILURES:
        # While it backs off, only an event has the registry's answer.
        failed = (e["message"] for e in warnings if "Failed to pull" in e.get("message", ""))
        cause = f"the image {status.get('image')} cannot be pulled"
        fix = "Check its name and tag. A private registry needs pull_secrets."
        return Reason(cause, next(failed, message or reason), fix)
    if reason in ("CreateContainerConfigError", "CreateContainerError", "RunContainerError"):
        cause = "a container of the job cannot be created"
        return _missing(message) or Reason(cause, message, "Correct what it names.")
    ended = last_termination(status)
    if status.get("name") == MASTER_WAIT_CONTAINER and status.get("state"):
        state = status["state"]
        if "running" in state or (ended and ended["exitCode"]):
            return Reason("the workers wait for the master to start", is_routine=True)
    if ended and ended["exitCode"]:
        namespace = pod.body["metadata"].get("namespace")
        command = f"kubectl logs {pod.name} -c {status['name']} -n {namespace}"
        return Reason(
            f"the init container {status['name']} fails",
            f"Exit code {ended['exitCode']}. {ended.get('message', '')}",
            f"It comes from the runtime or the manifest. Read its log with `{command}`.",
        )
    return None


def _for_mount(message: str) -> Reason:
    fix = "Check the PVC and its storage driver."
    if "Multi-Attach" in message:
        fix = "Another machine holds it. Use a ReadWriteMany PVC."
    return _missing(message) or Reason("a volume of the job cannot be mounted", message, fix)


def _missing(message: str) -> Reason | None:
    fix = "Create it in the job's namespace, or correct its name."
    if found := re.search(r'(secret|configmap) "(.*?)" not found', message):
        kind = "Secret" if found[1] == "secret" else "ConfigMap"
        return Reason(f"the {kind} {found[2]} does not exist", message, fix)
    if found := re.search(r"couldn't find key (\S+) in (Secret|ConfigMap) (?:\S+/)?(\S+)", message):
        return Reason(f"the {found[2]} {found[3]} has no key {found[1]}", message, "Add that key.")
    return None
