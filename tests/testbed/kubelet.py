"""Stands in for a kubelet: runs a bound pod's first container, reports it, and serves its log."""

import signal
import time

import requests

from testbed import logserver
from testbed.container import Container, NotReady
from testbed.loop import Controller, now

NODE = "node-a"


class _Pod:
    def __init__(self, body, folder):
        self.body, self.folder = body, folder
        self.runs = []
        self.restart_at = self.kill_at = None
        self.reported, self.events = None, set()
        self.eviction = None  # Set to a message, to evict it as a kubelet does.


class Kubelet(Controller):
    watched = ("/api/v1/pods",)

    def __init__(self, plane, images, folder, node=NODE):
        super().__init__(plane.admin)
        self.images, self._folder, self._node = images, folder, node
        self.pods = {}
        self.on_nfs = set()  # The namespaces whose pods each see their claims as an NFS client.
        self._beat = 0
        self._server = logserver.serve(plane, self.find)
        labels = {"kubernetes.io/hostname": node}
        self.api.create("/api/v1/nodes", {"metadata": {"name": node, "labels": labels}})
        self._heartbeat()
        self.api.patch(f"/api/v1/nodes/{node}", {"spec": {"taints": None}})

    def stop(self):
        super().stop()
        for pod in self.pods.values():
            for run in pod.runs:
                run.kill()
        self._server.shutdown()
        self._server.server_close()

    def find(self, namespace, name):
        for pod in list(self.pods.values()):
            if (pod.body["metadata"]["namespace"], pod.body["metadata"]["name"]) == (
                namespace,
                name,
            ):
                return pod
        return None

    def _heartbeat(self):
        capacity = {"cpu": "256", "memory": "1Ti", "pods": "1000", "nvidia.com/gpu": "4"}
        status = {
            "capacity": capacity,
            "allocatable": capacity,
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self._server.server_port}},
            "conditions": [{"type": "Ready", "status": "True", "lastHeartbeatTime": now()}],
        }
        self.api.patch(f"/api/v1/nodes/{self._node}/status", {"status": status})
        self._beat = time.monotonic()

    def reconcile(self):
        if time.monotonic() - self._beat > 5:
            self._heartbeat()
        bound = self.api.items("/api/v1/pods", fieldSelector=f"spec.nodeName={self._node}")
        for uid in self.pods.keys() - {body["metadata"]["uid"] for body in bound}:
            for run in self.pods.pop(uid).runs:
                run.kill()
        for body in bound:
            uid = body["metadata"]["uid"]
            pod = self.pods.setdefault(uid, _Pod(body, self._folder / uid))
            pod.body = body
            pod.folder.mkdir(parents=True, exist_ok=True)
            try:
                self._sync(pod)
            except requests.HTTPError as error:
                if error.response.status_code != 404:
                    raise

    def _sync(self, pod):
        meta, spec = pod.body["metadata"], pod.body["spec"]
        path = f"/api/v1/namespaces/{meta['namespace']}/pods/{meta['name']}"
        deleting = "deletionTimestamp" in meta
        run = pod.runs[-1] if pod.runs else None
        if deleting and run and not run.ended and not run.is_starting:
            if pod.kill_at is None:
                pod.kill_at = time.monotonic() + meta["deletionGracePeriodSeconds"]
                run.send(signal.SIGTERM)
            elif time.monotonic() > pod.kill_at:
                run.kill()

        if pod.eviction and run:
            run.kill()
        restarts = spec["restartPolicy"] != "Never" and not pod.eviction
        again = run and run.ended and run.terminated["exitCode"] and restarts
        if again and pod.restart_at is None:
            # The first restart is immediate, and later ones back off.
            pod.restart_at = time.monotonic() + (
                10 * 2 ** (len(pod.runs) - 2) if pod.runs[1:] else 0
            )
        waiting = {"reason": "CrashLoopBackOff"} if again and not deleting else None
        if not deleting and (run is None or (again and time.monotonic() >= pod.restart_at)):
            previous = run.terminated if run else None
            try:
                run = Container(self, pod.body, pod.folder)
                run.previous, pod.restart_at, waiting = previous, None, None
                pod.runs.append(run)
            except NotReady as why:
                quiet = why.reason == "ContainerCreating"
                waiting = {"reason": why.reason, **({} if quiet else {"message": why.message})}
                if why.reason == "ErrImagePull" and int(time.time()) % 4 > 1:
                    waiting = {"reason": "ImagePullBackOff", "message": "Back-off pulling image"}
                self._event(pod, why.event, why.message)

        status = _status(pod, run, waiting, deleting)
        if status != pod.reported:
            ready = str(status["containerStatuses"][0]["ready"])
            conditions = [{"type": kind, "status": ready} for kind in ("Ready", "ContainersReady")]
            changes = {"status": {**status, "conditions": conditions}}
            self.api.patch(f"{path}/status", changes, "strategic-merge")
            pod.reported = status
        if deleting and status["phase"] in ("Succeeded", "Failed"):
            self.api.delete(path, gracePeriodSeconds=0)

    def _event(self, pod, reason, message):
        meta = pod.body["metadata"]
        if message not in pod.events:
            subject = {"kind": "Pod", **{key: meta[key] for key in ("name", "namespace", "uid")}}
            event = {
                "type": "Warning",
                "reason": reason,
                "message": message,
                "lastTimestamp": now(),
            }
            event |= {"metadata": {"generateName": f"{meta['name']}."}, "involvedObject": subject}
            self.api.create(f"/api/v1/namespaces/{meta['namespace']}/events", event)
            pod.events.add(message)


def _status(pod, run, waiting, deleting):
    container = pod.body["spec"]["containers"][0]
    last = run.previous if run else None
    if run is None:
        phase, state = "Failed" if deleting else "Pending", {"waiting": waiting or {}}
    elif waiting:
        phase, state, last = "Running", {"waiting": waiting}, run.terminated
    elif run.ended:
        phase = "Failed" if run.terminated["exitCode"] else "Succeeded"
        state = {"terminated": run.terminated}
    else:
        phase, state = "Running", {"running": {"startedAt": run.started}}
    entry = {
        "name": container["name"],
        "image": container["image"],
        "imageID": "",
        "ready": "running" in state,
        "restartCount": max(len(pod.runs) - 1, 0),
        "state": state,
        "lastState": {"terminated": last} if last else {},
    }
    evicted = {"reason": "Evicted", "message": pod.eviction} if pod.eviction and run.ended else {}
    return {"phase": phase, "podIP": "127.0.0.1", "containerStatuses": [entry], **evicted}
