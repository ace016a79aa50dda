"""Stands in for Kueue: holds a queued job until its queue has quota, and preempts it.

It writes real Workload objects. The real one suspends a job in a webhook; here the stand-in for
its operator asks before it makes any pod.
"""

from testbed.loop import now, owned_by

API = "/apis/kueue.x-k8s.io/v1beta2"
NO_QUOTA = (
    "couldn't assign flavors to pod set node: insufficient unused quota for nvidia.com/gpu "
    "in flavor default, 2 more needed"
)
PREEMPTED = "Preempted to accommodate a workload due to prioritization in the ClusterQueue"


class Kueue:
    def __init__(self, api):
        self._api = api
        self.closed = set()  # The namespaces whose queues have no quota.

    def admit(self, job_path, job):
        """Returns the job as Kueue leaves it."""
        meta = job["metadata"]
        queue = meta.get("labels", {}).get("kueue.x-k8s.io/queue-name")
        if not queue:
            return job
        workloads = f"{API}/namespaces/{meta['namespace']}/workloads"
        path = f"{workloads}/job-{meta['name']}-{meta['uid'][:5]}"
        workload = self._api.get(path) or self._api.create(
            workloads, _workload(job, path.rpartition("/")[2], queue)
        )
        held = {c["type"]: c for c in workload.get("status", {}).get("conditions", [])}
        was_admitted = held.get("Admitted", {}).get("status") == "True"
        admitted = workload["spec"]["active"] and meta["namespace"] not in self.closed
        if not held or admitted != was_admitted:
            self._api.patch(f"{path}/status", _status(workload, admitted, was_admitted))
        has_policy = job["apiVersion"].startswith("kubeflow.org")
        holder = job["spec"].get("runPolicy", {}) if has_policy else job["spec"]
        if holder.get("suspend", False) == admitted:
            change = {"suspend": not admitted}
            return self._api.patch(
                job_path, {"spec": {"runPolicy": change} if has_policy else change}
            )
        return job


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


def _status(workload, admitted, was_admitted):
    if admitted:
        rows = [(kind, "True", kind, "") for kind in ("QuotaReserved", "Admitted")]
    else:
        rows = [("QuotaReserved", "False", "Pending", NO_QUOTA)]
    if was_admitted and not admitted:
        why = ("Preempted", PREEMPTED) if workload["spec"]["active"] else ("Deactivated", "")
        rows.append(("Evicted", "True", *why))
    names = ("type", "status", "reason", "message")
    conditions = [{**dict(zip(names, r, strict=True)), "lastTransitionTime": now()} for r in rows]
    return {"status": {"conditions": conditions}}
