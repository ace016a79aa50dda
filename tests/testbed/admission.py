"""Admission webhooks, which the real API server calls on 127.0.0.1."""

import base64
import copy
import json

from testbed.web import Handler, serve_tls

_ROOT = "/apis/admissionregistration.k8s.io/v1"


class Refused(Exception):
    pass


class _Handler(Handler):
    disable_nagle_algorithm = True

    def do_POST(self):
        review = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        request = review.pop("request")
        item, response = copy.deepcopy(request["object"]), {"uid": request["uid"], "allowed": True}
        try:
            self.server.hooks[self.path.partition("?")[0]](item)
        except Refused as error:
            response |= {"allowed": False, "status": {"code": 403, "message": str(error)}}
        if item != request["object"]:
            patch = [{"op": "add", "path": f"/{k}", "value": item[k]} for k in ("metadata", "spec")]
            encoded = base64.b64encode(json.dumps(patch).encode()).decode()
            response |= {"patchType": "JSONPatch", "patch": encoded}
        body = json.dumps({**review, "response": response}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


class Webhooks:
    def __init__(self, plane):
        self._plane, self._server = plane, serve_tls(_Handler, plane)
        self._server.hooks = {}

    def add(self, kind, name, hook, resources, operations):
        """`hook` changes the object in place, or raises Refused. A resource is group/plural."""
        self._server.hooks[f"/{name}"] = hook
        rules = [
            {"apiGroups": [g], "apiVersions": ["*"], "resources": [r], "operations": operations}
            for g, r in (resource.split("/") for resource in resources)
        ]
        client = {
            "url": f"https://127.0.0.1:{self._server.server_port}/{name}",
            "caBundle": base64.b64encode(self._plane.certificate.read_bytes()).decode(),
        }
        webhook = {"name": name, "clientConfig": client, "rules": rules, "sideEffects": "None"}
        webhook |= {"admissionReviewVersions": ["v1"], "timeoutSeconds": 30}
        body = {"metadata": {"name": name}, "webhooks": [webhook]}
        self._plane.admin.create(f"{_ROOT}/{kind}webhookconfigurations", body)

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
