"""The whole test cluster, and a namespace of its own for each test."""

import uuid

from testbed.controlplane import TRAINER, ControlPlane
from testbed.kubelet import Kubelet
from testbed.servers import ACCESS_KEY, SECRET_KEY, until
from testbed.trainer import TrainerController

ACCOUNT = "pipeline-runner"
_RULES = [
    ("trainer.kubeflow.org", ["trainjobs"], ["create", "get", "list", "watch", "delete"]),
    ("trainer.kubeflow.org", ["trainingruntimes"], ["get"]),
    ("batch", ["jobs"], ["create", "get", "patch", "delete"]),
    ("", ["configmaps"], ["create", "get", "delete"]),
    ("", ["pods"], ["list", "watch"]),
    ("", ["pods/log"], ["get"]),
]


class Cluster:
    def __init__(self, folder, images, tag="v2.3.0"):
        self.folder = folder
        self.plane = ControlPlane(folder)
        self.api = self.plane.admin
        self.plane.install_trainer(tag)
        self.plane.start_controllers()
        self.kubelet = Kubelet(self.plane, images, folder / "pods").start()
        self.trainer = TrainerController(self.api).start()

    def stop(self):
        self.trainer.stop()
        self.kubelet.stop()
        self.plane.stop()


class Namespace:
    """With an account that holds only the rights that the docs list."""

    def __init__(self, cluster):
        self.cluster, self.api = cluster, cluster.api
        self.name = f"test-{uuid.uuid4().hex[:8]}"
        self.folder = cluster.folder / self.name
        self.folder.mkdir()
        self.core = f"/api/v1/namespaces/{self.name}"
        self.trainer = f"{TRAINER}/namespaces/{self.name}"
        self.batch = f"/apis/batch/v1/namespaces/{self.name}"
        self.rbac = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{self.name}"
        self.api.create("/api/v1/namespaces", {"metadata": {"name": self.name}})
        self.api.create(f"{self.core}/serviceaccounts", {"metadata": {"name": ACCOUNT}})
        rules = [{"apiGroups": [g], "resources": r, "verbs": v} for g, r, v in _RULES]
        metadata = {"name": "kfp-trainjob"}
        self.api.create(f"{self.rbac}/roles", {"metadata": metadata, "rules": rules})
        binding = {
            "metadata": metadata,
            "roleRef": {"kind": "Role", **metadata},
            "subjects": [{"kind": "ServiceAccount", "name": ACCOUNT, "namespace": self.name}],
        }
        self.api.create(f"{self.rbac}/rolebindings", binding)
        until(lambda: self.api.get(f"{self.core}/serviceaccounts/default"))
        self.kubeconfig = self.api.write_kubeconfig(
            self.folder / "kubeconfig", self.token(), self.name
        )

    def token(self):
        path = f"{self.core}/serviceaccounts/{ACCOUNT}/token"
        return self.api.create(path, {"spec": {}})["status"]["token"]

    def add_claim(self, name="models", mode="ReadWriteMany"):
        """Returns the folder behind it."""
        folder = self.folder / name
        folder.mkdir()
        size, volume = {"storage": "1Gi"}, f"{self.name}-{name}"
        spec = {"capacity": size, "accessModes": [mode], "hostPath": {"path": str(folder)}}
        self.api.create("/api/v1/persistentvolumes", {"metadata": {"name": volume}, "spec": spec})
        spec = {"accessModes": [mode], "resources": {"requests": size}, "volumeName": volume}
        claims = f"{self.core}/persistentvolumeclaims"
        self.api.create(claims, {"metadata": {"name": name}, "spec": spec})
        until(lambda: self.api.get(f"{claims}/{name}")["status"].get("phase") == "Bound")
        return folder

    def add_secret(self, name="s3", data=None):
        data = data or {"accesskey": ACCESS_KEY, "secretkey": SECRET_KEY}
        self.api.create(f"{self.core}/secrets", {"metadata": {"name": name}, "stringData": data})

    def jobs_ever(self):
        jobs = list(self.cluster.trainer.seen.values())
        return [job for job in jobs if job["metadata"]["namespace"] == self.name]

    def pods(self):
        return self.api.items(f"{self.core}/pods", labelSelector="jobset.sigs.k8s.io/jobset-name")

    def leftovers(self):
        paths = (f"{self.trainer}/trainjobs", f"{self.batch}/jobs", f"{self.core}/configmaps")
        found = [item for path in paths for item in self.api.items(path)] + self.pods()
        return [n for item in found if (n := item["metadata"]["name"]) != "kube-root-ca.crt"]

    def delete(self):
        self.api.delete(f"/api/v1/namespaces/{self.name}")
