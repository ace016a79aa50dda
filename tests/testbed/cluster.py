"""The cluster that tests run against: the test bed, or one that a kubeconfig names."""

import json

import pytest
from kubernetes import client, config

from testbed.admission import Webhooks
from testbed.controlplane import Client, ControlPlane, upstream
from testbed.kubelet import Kubelet
from testbed.kuberay import KubeRay
from testbed.kueue import Kueue
from testbed.operators import Operator
from testbed.recorder import Recorder
from testbed.trainer import TrainerController

_MPI_CRDS = {"v1": "training-operator-v1.9.4", "v2beta1": "mpi-operator-v0.8.0"}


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
        self._install_jobset(tag)
        self.trainer = TrainerController(self.api, tag, self.kueue)
        self.webhooks, trainjobs = Webhooks(self.plane), "trainer.kubeflow.org/trainjobs"
        name, always = "validator.trainjob.trainer.kubeflow.org", ["CREATE", "UPDATE"]
        self.webhooks.add("validating", name, self.trainer.validate, [trainjobs], always)
        if self.kueue:
            queued = [trainjobs, "batch/jobs"]
            self.webhooks.add("mutating", "mjob.kb.io", self.kueue.default, queued, ["CREATE"])
        self.plane.start_controllers()
        self.kubelet = Kubelet(self.plane, images, folder / "pods").start()
        self.trainer.start()
        self.seen, self.operators, self._mpi = {}, {}, None
        self.recorder = Recorder(self.api, self.seen).start()

    def _install_jobset(self, tag):
        """The older Trainers get it without its schema, which takes seconds to load."""
        name = "jobset-v0.12.0/jobset.x-k8s.io_jobsets.yaml"
        if tag != "v2.3.0":
            crd = upstream(f"crds/{name}")
            anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
            for version in crd["spec"]["versions"]:
                version["schema"] = {"openAPIV3Schema": anything}
            self.api.create("/apis/apiextensions.k8s.io/v1/customresourcedefinitions", crd)
        self.plane.install_crd(name)

    def serve_all_kinds(self, mpi="v2beta1"):
        """A cluster has one of the two MPIJobs, so this may replace the other."""
        if mpi == self._mpi:
            return
        if self._mpi:
            self.operators.pop("MPIJob").stop()
            self.plane.remove_crd("mpijobs.kubeflow.org")
        else:
            for kind in ("PyTorchJob", "TFJob"):
                self.plane.install_crd(f"{_MPI_CRDS['v1']}/kubeflow.org_{kind.lower()}s.yaml")
                self._operate(kind, "v1")
            for plural in ("rayjobs", "rayclusters"):
                self.plane.install_crd(f"kuberay-v1.7.0/ray.io_{plural}.yaml")
            self.operators["RayJob"] = KubeRay(self.api, self.kueue).start()
        self.plane.install_crd(f"{_MPI_CRDS[mpi]}/kubeflow.org_mpijobs.yaml")
        self._operate("MPIJob", mpi)
        self._mpi = mpi
        # Or its garbage collector would take 30 s to learn of them.
        self.plane.manager.stop()
        self.plane.manager.start()
        self.recorder.stop()
        self.recorder = Recorder(self.api, self.seen).start()

    def serve_jaxjob(self):
        """In Training Operator v1.9.4, its spec is that of TFJob, less two unused fields."""
        tfjob = upstream(f"crds/{_MPI_CRDS['v1']}/kubeflow.org_tfjobs.yaml")
        text = json.dumps(tfjob).replace("TFJob", "JAXJob").replace("tfjob", "jaxjob")
        self.plane.serve(json.loads(text.replace("tfReplicaSpecs", "jaxReplicaSpecs")))
        self._operate("JAXJob", "v1")

    def _operate(self, kind, version):
        root = f"/apis/kubeflow.org/{version}"
        self.operators[kind] = Operator(self.api, root, kind, self.kueue).start()

    def take_errors(self):
        errors = []
        for part in (self.kubelet, self.trainer, *self.operators.values()):
            errors, part.errors = errors + part.errors, []
        return errors

    def stop(self):
        for part in (self.recorder, *self.operators.values(), self.trainer, self.kubelet):
            part.stop()
        self.plane.stop()
        self.webhooks.stop()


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
        self.seen = {}
        self.recorder = Recorder(self.api, self.seen).start()

    def __getattr__(self, name):
        if name in ("plane", "kubelet", "trainer", "kueue", "serve_all_kinds", "serve_jaxjob"):
            pytest.skip(f"needs the test bed's {name}")
        raise AttributeError(name)

    def take_errors(self):
        return []

    def stop(self):
        self.recorder.stop()
