"""Stands in for the Trainer controller and its webhook: a TrainJob and its runtime to a JobSet.

The differences: each job gets a free port instead of 29500, because all pods share this machine's
network, and the ssh keys are no keys. One loop also runs the stand-ins for JobSet and Kueue.
"""

import collections
import contextlib
import time

import requests

from testbed import jobset as jobsets
from testbed import trainer_plugins as plugins
from testbed.admission import Refused
from testbed.controlplane import TRAINER
from testbed.loop import Controller, held, now, owned_by, with_condition
from testbed.servers import free_ports

_MUTABLE = ("nodeSelector", "tolerations", "schedulingGates")


class TrainerController(Controller):
    watched = (f"{TRAINER}/trainjobs", "/apis/batch/v1/jobs")

    def __init__(self, api, tag, kueue=None):
        super().__init__(api)
        self.finished_at = {}
        self.ignored = set()  # The namespaces in which this controller is as good as down.
        self._tag, self._kueue, self._reported = tag, kueue, set()
        self._snapshots = {}  # Each job's runtime and port.

    def validate(self, trainjob):
        """The webhook, for a creation and for every update."""
        plugins.validate(trainjob, self._runtime(trainjob), self._tag)

    def reconcile(self):
        owned = collections.defaultdict(list)
        jobs = self.api.items("/apis/batch/v1/jobs")
        for item in (*jobs, *self.api.items(f"{jobsets.ROOT}/jobsets")):
            for owner in item["metadata"].get("ownerReferences", []):
                owned[owner["uid"]] += [item] * owner.get("controller", False)
        if self._kueue:
            self._kueue.admit_plain(jobs)
        # As in Trainer, one that is being deleted still gets its JobSet.
        for trainjob in self.api.items(f"{TRAINER}/trainjobs"):
            meta = trainjob["metadata"]
            if held(trainjob) & {"Complete", "Failed"} or meta["namespace"] in self.ignored:
                continue
            try:
                self._sync(trainjob, next(iter(owned[meta["uid"]]), None), owned)
            except Refused as error:
                # As in Trainer: no condition, only an event, and endless retries.
                message = f"TrainJob resources reconciliation failed: {error}"
                self._warn(trainjob, "TrainJobResourcesCreationFailed", message)

    def _sync(self, trainjob, jobset, owned):
        meta = trainjob["metadata"]
        path = f"{TRAINER}/namespaces/{meta['namespace']}/trainjobs/{meta['name']}"
        jobset = jobset or self._create(trainjob)
        if self._kueue:
            trainjob = self._kueue.admit(path, trainjob)
        suspend = trainjob["spec"].get("suspend", False)
        if suspend != ("Suspended" in held(trainjob)):
            condition = ("Suspended", str(suspend), "Suspended" if suspend else "Resumed", "")
            trainjob = self.api.patch(f"{path}/status", with_condition(trainjob, *condition))
        if suspend != jobset["spec"]["suspend"]:
            if _fixed(self._build(trainjob)) != self._snapshots[meta["uid"]][2]:
                raise Refused("spec.replicatedJobs: Invalid value: field is immutable")
            jobset = self.api.patch(jobsets.path_of(jobset), {"spec": {"suspend": suspend}})
        jobset = jobsets.sync(self.api, jobset, owned[jobset["metadata"]["uid"]], self._warn)
        for each in jobset.get("status", {}).get("conditions", []):
            kind = {"Completed": "Complete"}.get(each["type"], each["type"])
            ending = with_condition(trainjob, kind, "True", each["reason"], each["message"])
            self.finished_at[meta["name"]] = time.time()
            self.api.patch(f"{path}/status", ending)

    def _build(self, trainjob):
        runtime, port, _ = self._snapshots[trainjob["metadata"]["uid"]]
        return plugins.jobset_of(trainjob, runtime, self._tag, port)

    def _create(self, trainjob):
        uid, name, namespace = (trainjob["metadata"][k] for k in ("uid", "name", "namespace"))
        if uid not in self._snapshots:
            self._snapshots[uid] = [self._runtime(trainjob), free_ports(1)[0], None]
        jobset, runtime = self._build(trainjob), self._snapshots[uid][0]
        self._snapshots[uid][2] = _fixed(jobset)
        if "mpi" in runtime["spec"].get("mlPolicy", {}):
            keys = {"stringData": dict.fromkeys(["ssh-privatekey", "ssh-publickey"], "none")}
            hosts = {"data": {"hostfile": plugins.hostfile(trainjob, runtime, jobset)}}
            beside = (("secrets", "ssh-auth", keys), ("configmaps", "hostfile", hosts))
            for plural, suffix, body in beside:
                meta = {"name": f"{name}-mpi-{suffix}", "ownerReferences": owned_by(trainjob)}
                path = f"/api/v1/namespaces/{namespace}/{plural}"
                self.api.request("POST", path, {"metadata": meta, **body})
        reply = self.api.request("POST", f"{jobsets.ROOT}/namespaces/{namespace}/jobsets", jobset)
        if reply.status_code in (400, 422):
            raise Refused(reply.json()["message"])
        reply.raise_for_status()
        return reply.json()

    def _runtime(self, trainjob):
        ref, namespace = trainjob["spec"]["runtimeRef"], trainjob["metadata"]["namespace"]
        scope = f"namespaces/{namespace}/" if ref["kind"] == "TrainingRuntime" else "cluster"
        runtime = self.api.get(f"{TRAINER}/{scope}trainingruntimes/{ref['name']}")
        if runtime is None:
            raise Refused(f'{ref["kind"]}.trainer.kubeflow.org "{ref["name"]}" not found')
        return runtime

    def _warn(self, item, reason, message):
        meta = item["metadata"]
        if (meta["uid"], message) in self._reported:
            return
        subject = {key: meta[key] for key in ("name", "namespace", "uid")}
        event = {
            "metadata": {"generateName": f"{meta['name']}."},
            "involvedObject": {"kind": item["kind"], "apiVersion": item["apiVersion"], **subject},
            "type": "Warning",
            "reason": reason,
            "message": message,
            "lastTimestamp": now(),
        }
        with contextlib.suppress(requests.HTTPError):
            self.api.create(f"/api/v1/namespaces/{meta['namespace']}/events", event)
            self._reported.add((meta["uid"], message))


def _fixed(jobset):
    """What JobSet's webhook lets no update change."""
    pods = [plugins.pod_of(job)["spec"] for job in jobset["spec"]["replicatedJobs"]]
    return [{key: pod[key] for key in pod.keys() - _MUTABLE} for pod in pods]
