"""Progress reaches the step's log, Trainer's status and Open Data Hub's endpoint."""

import http.server
import json

import requests

from helpers import cli
from messages import LINES_LEFT_OUT, assert_line
from testbed.servers import free_ports, until
from testbed.web import serve_tls

LINE = "epoch 1/2  step 25/100  loss 0.5000  1,200 examples/s  90 s left"
REPORT = f"echo '{LINE}'; until [ -e /kfp-trainjob/pvc/models/go ]; do sleep 0.1; done"


class StatusServer(http.server.BaseHTTPRequestHandler):
    """Stands in for Trainer's, and leaves the judging of the body to the real schema."""

    def do_POST(self):
        namespace = self.server.namespace
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_known = self.headers["Authorization"] == "Bearer projected"
        if is_known:
            path = f"{namespace.trainer}/trainjobs/{namespace.jobs()[0]['metadata']['name']}/status"
            kind = "application/merge-patch+json"
            namespace.api.call("PATCH", path, {"status": body}, kind, fieldValidation="Strict")
        self.send_response(200 if is_known else 401)
        self.end_headers()

    def log_message(self, *_):
        pass


def test_progress_reaches_all_three(namespace, step, tmp_path):
    plane, (port,) = namespace.cluster.plane, free_ports(1)
    server = serve_tls(StatusServer, plane)
    server.namespace = namespace
    namespace.add_secret("status", {"token": "projected", "ca": plane.certificate.read_text()})
    running = step(
        command=["sh", "-c", REPORT],
        mounts={"/status": "secret://status"},
        env={
            "KUBEFLOW_TRAINER_SERVER_URL": f"https://127.0.0.1:{server.server_port}/status",
            "KUBEFLOW_TRAINER_SERVER_TOKEN": "/status/token",
            "KUBEFLOW_TRAINER_SERVER_CA_CERT": "/status/ca",
        },
        annotations={
            "trainer.opendatahub.io/progression-tracking": "true",
            "trainer.opendatahub.io/metrics-port": str(port),
        },
        keep_job=True,
    ).start()
    try:
        running.expect(f"[node 0] {LINE}")
        status = until(lambda: namespace.jobs()[0].get("status", {}).get("trainerStatus"), 15)
    finally:
        server.shutdown()
        server.server_close()

    assert (status["progressPercentage"], status["estimatedRemainingSeconds"]) == (25, 90)
    assert {"name": "loss", "value": "0.5"} in status["metrics"]
    env = {"KUBECONFIG": str(namespace.kubeconfig)}
    assert_line(cli("jobs", "list", cwd=tmp_path, env=env).stdout, "25%", "1 min 30 s")
    served = requests.get(f"http://127.0.0.1:{port}/metrics", timeout=5).json()
    assert (served["currentStep"], served["totalSteps"], served["totalEpochs"]) == (25, 100, 2)

    namespace.open_gate()
    running.finish(0)
    ended = namespace.pods()[0]["status"]["containerStatuses"][0]["state"]["terminated"]
    assert json.loads(ended["message"]) == served


def test_a_flood_is_cut_and_its_end_and_the_other_node_are_kept(step):
    flood = 'if [ $PET_NODE_RANK = 0 ]; then seq 2000000; else sleep 1; fi; echo "the end"'
    log = step(flood, num_nodes=2).start().finish(0)
    assert len(log) < 6 * 2**20
    assert_line(log, "[node 0]", LINES_LEFT_OUT)
    assert "[node 0] 2000000\n[node 0] the end" in log
    assert "[node 1] the end" in log
