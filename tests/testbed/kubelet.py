"""Stands in for a kubelet: runs a bound pod's first container, reports it, and serves its log."""

import contextlib
import http.server
import signal
import ssl
import threading
import time
from urllib.parse import parse_qsl, urlsplit

import requests

from testbed.container import Container, NotReady
from testbed.loop import Controller, now

NODE = "node-a"


class _Pod:
    def __init__(self, body, folder):
        self.body, self.folder = body, folder
        self.runs = []
        self.restart_at = self.kill_at = None
        self.reported, self.events = None, set()


class Kubelet(Controller):
    watched = ("/api/v1/pods",)

    def __init__(self, plane, images, folder):
        super().__init__(plane.admin)
        self.images, self._folder = images, folder
        self.pods = {}
        self._beat = 0
        self._server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Logs)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(plane.certificate, plane.key)
        self._server.socket = context.wrap_socket(self._server.socket, server_side=True)
        self._server.socket.listen(256)
        self._server.kubelet = self
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        self.api.create("/api/v1/nodes", {"metadata": {"name": NODE}})
        self._heartbeat()
        self.api.patch(f"/api/v1/nodes/{NODE}", {"spec": {"taints": None}})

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
        self.api.patch(f"/api/v1/nodes/{NODE}/status", {"status": status})
        self._beat = time.monotonic()

    def reconcile(self):
        if time.monotonic() - self._beat > 5:
            self._heartbeat()
        bound = self.api.items("/api/v1/pods", fieldSelector=f"spec.nodeName={NODE}")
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
        if deleting and run and not run.ended:
            if pod.kill_at is None:
                pod.kill_at = time.monotonic() + meta["deletionGracePeriodSeconds"]
                run.send(signal.SIGTERM)
            elif time.monotonic() > pod.kill_at:
                run.kill()

        again = (
            run and run.ended and run.terminated["exitCode"] and spec["restartPolicy"] != "Never"
        )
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
                self._event(pod, why.event, why.message)

        status = _status(pod, run, waiting, deleting)
        if status != pod.reported:
            ready = {"type": "Ready", "status": str(bool(run and not run.ended))}
            others = [c for c in pod.body["status"].get("conditions", []) if c["type"] != "Ready"]
            self.api.patch(f"{path}/status", {"status": {**status, "conditions": [*others, ready]}})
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
    return {"phase": phase, "podIP": "127.0.0.1", "containerStatuses": [entry]}


class _Logs(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        pod = self.server.kubelet.find(*url.path.split("/")[2:4])
        back = 2 if query.get("previous") == "true" else 1
        if pod is None or len(pod.runs) < back:
            self.send_error(404 if pod is None else 400)
            return
        run, sent = pod.runs[-back], 0
        if "tailLines" in query:
            sent = max(len(run.log) - int(query["tailLines"]), 0)
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        while True:
            with run.changed:
                fresh = run.log[sent : sent + 2000]
                if not fresh and not run.ended and query.get("follow") == "true":
                    run.changed.wait(1)
                    continue
            sent += len(fresh)
            chunk = b"".join(
                f"{stamp} ".encode() + line if query.get("timestamps") == "true" else line
                for stamp, line in fresh
                if stamp[:19] >= query.get("sinceTime", "")[:19]
            )
            if chunk or not fresh:
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))
            if not fresh:
                return
