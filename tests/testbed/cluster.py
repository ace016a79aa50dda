"""The cluster that tests run against: the test bed, or one that a kubeconfig names."""

import pytest
from kubernetes import client, config

from testbed.controlplane import Client, ControlPlane
from testbed.kubelet import Kubelet
from testbed.kueue import Kueue
from testbed.trainer import Recorder, TrainerController


class Cluster:
    is_real = False

    def __init__(self, folder, images, tag="v2.3.0"):
        self.folder = folder
        self.plane = ControlPlane(folder)
        self.api = self.plane.admin
        self.plane.install_trainer(tag)
        self.kueue = None
        if tag == "v2.3.0":
            self.plane.install_crd("kueue-v0.19.2/kueue.x-k8s.io_workloads.yaml")
            self.kueue = Kueue(self.api)
        self.plane.start_controllers()
        self.kubelet = Kubelet(self.plane, images, folder / "pods").start()
        self.trainer = TrainerController(self.api, self.kueue).start()
        self.recorder = Recorder(self.api).start()

    def take_errors(self):
        errors = self.kubelet.errors + self.trainer.errors
        self.kubelet.errors, self.trainer.errors = [], []
        return errors

    def stop(self):
        for part in (self.recorder, self.trainer, self.kubelet, self.plane):
            part.stop()


class RealCluster:
    """A test that reaches for a stand-in, or for the control plane's insides, is skipped."""

    is_real = True

    def __init__(self, folder, kubeconfig):
        settings = client.Configuration()
        config.load_kube_config(kubeconfig, client_configuration=settings, persist_config=False)
        token = settings.api_key.get("authorization", "").removeprefix("Bearer ")
        identity = settings.cert_file and (settings.cert_file, settings.key_file)
        self.folder = folder
        self.api = Client(settings.host, token, settings.ssl_ca_cert, identity)
        self.recorder = Recorder(self.api).start()

    def __getattr__(self, name):
        if name in ("plane", "kubelet", "trainer", "kueue"):
            pytest.skip(f"needs the test bed's {name}")
        raise AttributeError(name)

    def take_errors(self):
        return []

    def stop(self):
        self.recorder.stop()
