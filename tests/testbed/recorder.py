"""Remembers every job that was ever created."""

from testbed.controlplane import TRAINER
from testbed.loop import Controller

JOBS = (
    f"{TRAINER}/trainjobs",
    "/apis/kubeflow.org/v1/pytorchjobs",
    "/apis/kubeflow.org/v1/tfjobs",
    "/apis/kubeflow.org/v1/mpijobs",
    "/apis/kubeflow.org/v2beta1/mpijobs",
    "/apis/ray.io/v1/rayjobs",
)


class Recorder(Controller):
    def __init__(self, api, seen):
        super().__init__(api)
        self.watched, self._seen = [path for path in JOBS if api.get(path)], seen

    def observe(self, event):
        if event["type"] != "ERROR":
            self._seen.setdefault(event["object"]["metadata"]["uid"], event["object"])

    def reconcile(self):
        pass
