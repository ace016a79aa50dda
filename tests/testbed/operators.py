"""Stands in for Training Operator v1 and the MPI Operator: a map of roles to their pods.

It follows their source, and knows nothing of the launcher. The differences: host aliases stand for
the Services, every port is a free one, no webhook checks a job, and `remote.py` stands for sshd
and for `kubectl exec`.
"""

import copy
import json
from pathlib import Path

from testbed.loop import Controller, held, owned_by, set_condition
from testbed.servers import free_ports

_LABEL = "training.kubeflow.org/"
_FIELDS = {"PyTorchJob": "pytorch", "TFJob": "tf", "MPIJob": "mpi", "JAXJob": "jax"}
_LEADERS = ("master", "chief", "launcher")


class Operator(Controller):
    def __init__(self, api, root, kind, kueue=None):
        super().__init__(api)
        self._root, self._kind, self._plural = root, kind, f"{kind.lower()}s"
        self._kueue, self._ports = kueue, {}
        self.watched = (f"{root}/{self._plural}", "/api/v1/pods", "/apis/batch/v1/jobs")
        self._is_v2 = root.endswith("v2beta1")

    def reconcile(self):
        for job in self.api.items(self.watched[0]):
            meta = job["metadata"]
            if "deletionTimestamp" not in meta:
                self._sync(f"{self._root}/namespaces/{meta['namespace']}/{self._plural}", job)

    def _sync(self, collection, job):
        name, namespace = job["metadata"]["name"], job["metadata"]["namespace"]
        path, core = f"{collection}/{name}", f"/api/v1/namespaces/{namespace}"
        launcher = f"/apis/batch/v1/namespaces/{namespace}/jobs/{name}-launcher"
        found = self.api.items(f"{core}/pods", labelSelector=f"{_LABEL}job-name={name}")
        pods = {pod["metadata"]["name"]: pod for pod in found}
        has_ended = held(job) & {"Succeeded", "Failed"}
        if self._kueue and not has_ended:
            job = self._kueue.admit(path, job)
        policy = job["spec"].get("runPolicy", {})

        def delete(phases):
            for each, pod in pods.items():
                if _phase(pod) in phases and "deletionTimestamp" not in pod["metadata"]:
                    self.api.delete(f"{core}/pods/{each}")

        def report(kind, status="True", message=""):
            set_condition(self.api, path, job, kind, status, f"{self._kind}{kind}", message)

        if has_ended:
            if policy.get("cleanPodPolicy", "None") != "None":
                delete(("Pending", "Running"))
            return
        if policy.get("suspend"):
            self.api.delete(launcher)
            delete(("Pending", "Running", "Succeeded", "Failed"))
            report("Suspended")
            return
        if "Suspended" in held(job):
            report("Suspended", "False")
            return
        outcome = self._outcome(job, pods, self.api.get(launcher) if self._is_v2 else None)
        if outcome:
            report(outcome, message=f"{self._kind} {name} has {outcome.lower()}.")
            return
        for wanted in self._pods(job):
            if self._is_v2 and wanted["metadata"]["name"] == f"{name}-launcher":
                if not self.api.get(launcher):
                    self.api.create(launcher.rpartition("/")[0], _as_job(wanted, policy))
            elif wanted["metadata"]["name"] not in pods:
                self.api.create(f"{core}/pods", wanted)
        report("Created")

    def _roles(self, job):
        given = job["spec"][f"{_FIELDS[self._kind]}ReplicaSpecs"]
        return {role.lower(): spec for role, spec in given.items()}

    def _outcome(self, job, pods, launcher_job):
        name, roles = job["metadata"]["name"], self._roles(job)
        if self._is_v2:
            ends = held(launcher_job or {})
            return "Succeeded" if "Complete" in ends else "Failed" if "Failed" in ends else None
        pods = {key: pod for key, pod in pods.items() if "deletionTimestamp" not in pod["metadata"]}
        done = [key for key, pod in pods.items() if _phase(pod) == "Succeeded"]
        leader = next((role for role in _LEADERS if role in roles), "worker")
        if {f"{name}-{leader}-0", f"{name}-launcher"} & set(done):
            return "Succeeded"
        if done and "elasticPolicy" in job["spec"]:
            return "Succeeded"
        statuses = [s for pod in pods.values() for s in pod["status"].get("containerStatuses", [])]
        limit = job["spec"].get("runPolicy", {}).get("backoffLimit")
        if limit is not None and sum(s["restartCount"] for s in statuses) >= max(limit, 1):
            return "Failed"
        return "Failed" if "Failed" in map(_phase, pods.values()) else None

    def _pods(self, job):
        name, roles = job["metadata"]["name"], self._roles(job)
        hosts = {
            (role, index): f"{name}-launcher" if role == "launcher" else f"{name}-{role}-{index}"
            for role, spec in roles.items()
            for index in range(spec.get("replicas", 1))
        }
        ports = self._ports.setdefault(job["metadata"]["uid"], free_ports(64))
        ports = dict(zip(hosts.values(), ports, strict=False))
        domain = f"{job['metadata']['namespace']}.svc"
        aliases = [alias for host in ports for alias in (host, f"{host}.{domain}")]
        for (role, index), host in hosts.items():
            pod = copy.deepcopy(roles[role]["template"])
            labels = {"job-name": name, "job-role": role}
            if self._kind != "MPIJob":
                labels = {"job-name": name, "replica-type": role, "replica-index": str(index)}
            meta = pod.setdefault("metadata", {})
            meta |= {"name": host, "ownerReferences": owned_by(job)}
            meta.setdefault("labels", {}).update({_LABEL + k: v for k, v in labels.items()})
            restarts = self._kind == "PyTorchJob" or (self._is_v2 and role == "launcher")
            default = "OnFailure" if restarts else "Never"
            pod["spec"]["restartPolicy"] = roles[role].get("restartPolicy", default)
            pod["spec"]["hostAliases"] = [{"ip": "127.0.0.1", "hostnames": aliases}]
            if self._kind == "PyTorchJob":
                values = _torch(job["spec"], hosts, ports, role, index)
            elif self._kind == "TFJob":
                values = _tensorflow(hosts, ports, domain, role, index)
            elif self._kind == "JAXJob":
                values = {"NUM_PROCESSES": len(hosts), "PROCESS_ID": index}
            else:
                values = self._mpi(job, pod["spec"], ports, host)
            variables = pod["spec"]["containers"][0].setdefault("env", [])
            variables += [{"name": key, "value": str(value)} for key, value in values.items()]
            yield pod

    def _mpi(self, job, pod, ports, host):
        name, container = job["metadata"]["name"], pod["containers"][0]
        pod.setdefault("volumes", []).append(
            {"name": "mpi-job-config", "configMap": {"name": f"{name}-config"}}
        )
        mount = {"name": "mpi-job-config", "mountPath": "/etc/mpi"}
        container.setdefault("volumeMounts", []).append(mount)
        if host != f"{name}-launcher":
            container.setdefault("command", ["python3", "/etc/mpi/remote.py", "--serve", host])
            return {}
        del pod["hostAliases"]  # Or mpirun would take the workers for its own machine.
        slots = job["spec"].get("slotsPerWorker", 1)
        files = {
            "hostfile": "".join(f"{each} slots={slots}\n" for each in ports if each != host),
            "ports.json": json.dumps(ports),
            "remote.py": Path(__file__).with_name("remote.py").read_text(),
        }
        meta = {"name": f"{name}-config", "ownerReferences": owned_by(job)}
        path = f"/api/v1/namespaces/{job['metadata']['namespace']}/configmaps"
        self.api.request("POST", path, {"metadata": meta, "data": files})
        return {
            "OMPI_MCA_orte_default_hostfile": "/etc/mpi/hostfile",
            "OMPI_MCA_plm_rsh_agent": "python3 /etc/mpi/remote.py",
            "OMPI_MCA_btl_tcp_if_include": "lo",
        }


def _phase(pod):
    return pod["status"].get("phase", "Pending")


def _as_job(pod, policy):
    template = {"metadata": {"labels": pod["metadata"]["labels"]}, "spec": pod["spec"]}
    spec = {"template": template, "backoffLimit": policy.get("backoffLimit", 6)}
    return {"metadata": pod["metadata"], "spec": spec}


def _torch(spec, hosts, ports, role, index):
    procs = spec.get("nprocPerNode", "auto")
    values = {"PET_NPROC_PER_NODE": procs, "PET_NNODES": len(hosts)}
    if master := hosts.get(("master", 0)):
        rank = index + (role != "master")
        values |= {"MASTER_ADDR": master, "MASTER_PORT": ports[master], "RANK": rank}
        values |= {"PET_MASTER_ADDR": master, "PET_MASTER_PORT": ports[master]}
        size = len(hosts) * (int(procs) if procs.isdecimal() else 1)
        values |= {"PET_NODE_RANK": rank, "WORLD_SIZE": size}
    if elastic := spec.get("elasticPolicy"):
        first = hosts["worker", 0]
        values["PET_NNODES"] = f"{elastic['minReplicas']}:{elastic['maxReplicas']}"
        values["PET_RDZV_ENDPOINT"] = f"{first}:{ports[first]}"
        values["PET_RDZV_BACKEND"] = elastic.get("rdzvBackend", "c10d")
        values["PET_MAX_RESTARTS"] = elastic.get("maxRestarts", 0)
    return values


def _tensorflow(hosts, ports, domain, role, index):
    cluster = {}
    for (each, _), host in hosts.items():
        cluster.setdefault(each, []).append(f"{host}.{domain}:{ports[host]}")
    config = {"cluster": cluster, "task": {"type": role, "index": index}, "environment": "cloud"}
    return {"TF_CONFIG": json.dumps(config)} if len(hosts) > 1 else {}
