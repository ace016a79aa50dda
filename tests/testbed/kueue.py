"""Stands in for Kueue: holds a queued TrainJob until its queue has quota, and preempts it.

It writes real Workload objects. The real one suspends a job in a webhook; here the stand-in for
Trainer asks before it makes any pod.
"""

from testbed.controlplane import TRAINER
from testbed.loop import now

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

    def admit(self, trainjob):
        """Returns the TrainJob as Kueue leaves it."""
        meta = trainjob["metadata"]
        queue = meta.get("labels", {}).get("kueue.x-k8s.io/queue-name")
        if not queue:
            return trainjob
        workloads = f"{API}/namespaces/{meta['namespace']}/workloads"
        path = f"{workloads}/trainjob-{meta['name']}-{meta['uid'][:5]}"
        workload = self._api.get(path) or self._api.create(
            workloads, _workload(trainjob, path.rpartition("/")[2], queue)
        )
        held = {c["type"]: c for c in workload.get("status", {}).get("conditions", [])}
        was_admitted = held.get("Admitted", {}).get("status") == "True"
        admitted = workload["spec"]["active"] and meta["namespace"] not in self.closed
        if not held or admitted != was_admitted:
            self._api.patch(f"{path}/status", _status(workload, admitted, was_admitted))
        if trainjob["spec"].get("suspend", False) == admitted:
            path = f"{TRAINER}/namespaces/{meta['namespace']}/trainjobs/{meta['name']}"
            return self._api.patch(path, {"spec": {"suspend": not admitted}})
        return trainjob


def _workload(trainjob, name, queue):
    meta = trainjob["metadata"]
    owner = {"apiVersion": trainjob["apiVersion"], "kind": "TrainJob", "controller": True}
    template = {"spec": {"containers": [{"name": "node"}]}}
    return {
        "apiVersion": API.removeprefix("/apis/"),
        "kind": "Workload",
        "metadata": {
            "name": name,
            "labels": {"kueue.x-k8s.io/job-uid": meta["uid"]},
            "ownerReferences": [{**owner, "name": meta["name"], "uid": meta["uid"]}],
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
