"""Stands in for Kueue: holds a queued job until its queue has quota, and evicts it.

It writes real Workload objects, and its webhook is a real one for TrainJobs and plain Jobs. For the
other kinds, the stand-in for the operator asks before it makes any pod.
"""

import time

from testbed.loop import held, now, owned_by

API = "/apis/kueue.x-k8s.io/v1beta2"
NO_QUOTA = (
    "couldn't assign flavors to pod set node: insufficient unused quota for nvidia.com/gpu "
    "in flavor default, 2 more needed"
)
PREEMPTED = "Preempted to accommodate a workload due to prioritization in the ClusterQueue"
QUEUE, PRIORITY = "kueue.x-k8s.io/queue-name", "kueue.x-k8s.io/priority-class"
PRIORITY_CLASSES = ("high",)
_BACKOFF_SECONDS = 0.5


class Kueue:
    def __init__(self, api):
        self._api = api
        # Each of these is by namespace.
        self.closed = set()  # Its queues have no quota.
        self.has_default = set()  # It has a LocalQueue named "default".
        self.takes_all = set()  # manageJobsWithoutQueueName
        self.pods_ready_timeout = {}  # waitForPodsReady, in seconds
        self._admitted_at, self._backs_off_until = {}, {}

    def default(self, job):
        """The webhook, for a creation."""
        meta = job["metadata"]
        if meta["namespace"] in self.has_default and not _is_child(job):
            meta.setdefault("labels", {}).setdefault(QUEUE, "default")
        if self._manages(job):
            job["spec"]["suspend"] = True
        if job["kind"] == "TrainJob":
            own = {"template": {"spec": {}}}
            patch = {"manager": "kueue.x-k8s.io/manager", "trainingRuntimeSpec": own}
            job["spec"].setdefault("runtimePatches", []).append(patch)

    def admit_plain(self, jobs):
        for job in jobs:
            meta = job["metadata"]
            # Kueue takes a Job as finished before it looks for a Workload.
            if job["spec"].get("completions") != 0 and not held(job) & {"Complete", "Failed"}:
                path = f"/apis/batch/v1/namespaces/{meta['namespace']}/jobs/{meta['name']}"
                self.admit(path, {**job, "apiVersion": "batch/v1", "kind": "Job"})

    def _manages(self, job):
        meta = job["metadata"]
        is_wanted = QUEUE in meta.get("labels", {}) or meta["namespace"] in self.takes_all
        return is_wanted and not _is_child(job) and "deletionTimestamp" not in meta

    def admit(self, job_path, job):
        """Returns the job as Kueue leaves it."""
        if not self._manages(job):
            return job
        labels = job["metadata"].get("labels", {})
        # For a class that does not exist, it only logs an error and makes no Workload.
        has_class = labels.get(PRIORITY, PRIORITY_CLASSES[0]) in PRIORITY_CLASSES
        admitted = has_class and self._judge(job, labels.get(QUEUE))
        has_policy = job["apiVersion"].startswith("kubeflow.org")
        holder = job["spec"].get("runPolicy", {}) if has_policy else job["spec"]
        if holder.get("suspend", False) != admitted:
            return job
        change = {"suspend": not admitted}
        if job["kind"] == "TrainJob" and admitted:
            change["runtimePatches"] = _as_it_knows_them(job["spec"]["runtimePatches"])
        return self._api.patch(job_path, {"spec": {"runPolicy": change} if has_policy else change})

    def _judge(self, job, queue):
        meta = job["metadata"]
        workloads = f"{API}/namespaces/{meta['namespace']}/workloads"
        path = f"{workloads}/job-{meta['name']}-{meta['uid'][:5]}"
        workload = self._api.get(path) or self._api.create(
            workloads, _workload(job, path.rpartition("/")[2], queue)
        )
        was_admitted, eviction = "Admitted" in held(workload), None
        if not workload["spec"]["active"]:
            eviction = "Deactivated", "The workload is deactivated"
        elif meta["namespace"] in self.closed:
            eviction = "Preempted", PREEMPTED
        elif was_admitted and self._is_late(meta):
            eviction = "PodsReadyTimeout", f"Exceeded the PodsReady timeout {meta['name']}"
            self._backs_off_until[meta["uid"]] = time.monotonic() + _BACKOFF_SECONDS
        is_due = time.monotonic() >= self._backs_off_until.get(meta["uid"], 0)
        admitted = bool(queue) and is_due and not eviction
        if "status" not in workload or admitted != was_admitted:
            self._admitted_at[meta["uid"]] = time.monotonic()
            self._api.patch(f"{path}/status", _status(queue, admitted, was_admitted and eviction))
        return admitted

    def _is_late(self, meta):
        limit = self.pods_ready_timeout.get(meta["namespace"])
        if not limit or time.monotonic() - self._admitted_at[meta["uid"]] < limit:
            return False
        pods = self._api.items(f"/api/v1/namespaces/{meta['namespace']}/pods")
        return not pods or not all("Ready" in held(pod) for pod in pods)


def _is_child(job):
    return any(owner.get("controller") for owner in job["metadata"].get("ownerReferences", []))


def _as_it_knows_them(value):
    """Kueue writes a TrainJob back through the types of Trainer v2.2."""
    if isinstance(value, dict):
        known = value.keys() - {"terminationGracePeriodSeconds"}
        return {key: _as_it_knows_them(value[key]) for key in known}
    return list(map(_as_it_knows_them, value)) if isinstance(value, list) else value


def _workload(job, name, queue):
    meta = job["metadata"]
    template = {"spec": {"containers": [{"name": "node"}]}}
    return {
        "apiVersion": API.removeprefix("/apis/"),
        "kind": "Workload",
        "metadata": {
            "name": name,
            "labels": {"kueue.x-k8s.io/job-uid": meta["uid"]},
            "ownerReferences": owned_by(job),
        },
        "spec": {"queueName": queue, "podSets": [{"name": "node", "template": template}]},
    }


def _status(queue, admitted, eviction):
    if admitted:
        rows = [(kind, "True", kind, "") for kind in ("QuotaReserved", "Admitted")]
    elif queue:
        rows = [("QuotaReserved", "False", "Pending", NO_QUOTA)]
    else:
        rows = [("QuotaReserved", "False", "Inadmissible", "LocalQueue  doesn't exist")]
    if eviction:
        rows.append(("Evicted", "True", *eviction))
    names = ("type", "status", "reason", "message")
    conditions = [{**dict(zip(names, r, strict=True)), "lastTransitionTime": now()} for r in rows]
    return {"status": {"conditions": conditions}}
