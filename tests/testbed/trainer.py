"""Stands in for the Trainer and JobSet controllers: a TrainJob and its runtime to an Indexed Job.

It follows the controllers' source, traps included, and knows nothing of the launcher. The
differences: no JobSet object is made, the webhook's refusals arrive as events, and each job gets a
free port instead of 29500 because all pods share this machine's network.
"""

import copy
import math
import re
import time

from testbed.controlplane import TRAINER
from testbed.loop import Controller, held, now, owned_by
from testbed.servers import free_ports

ANCESTOR = "trainer.kubeflow.org/trainjob-ancestor-step"
_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "volumes": "name",
    "env": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
}


class Refused(Exception):
    pass


class TrainerController(Controller):
    watched = (f"{TRAINER}/trainjobs", "/apis/batch/v1/jobs")

    def __init__(self, api, kueue=None):
        super().__init__(api)
        self.finished_at = {}
        self.ignored = set()  # The namespaces in which this controller is as good as down.
        self._kueue, self._reported = kueue, set()

    def reconcile(self):
        jobs = {}
        for job in self.api.items("/apis/batch/v1/jobs"):
            for owner in job["metadata"].get("ownerReferences", []):
                role = job["metadata"]["labels"].get("jobset.sigs.k8s.io/replicatedjob-name")
                jobs.setdefault(owner["uid"], {})[role] = job
        for trainjob in self.api.items(f"{TRAINER}/trainjobs"):
            meta = trainjob["metadata"]
            has_ended = held(trainjob) & {"Complete", "Failed"}
            if "deletionTimestamp" in meta or has_ended or meta["namespace"] in self.ignored:
                continue
            if self._kueue:
                path = f"{TRAINER}/namespaces/{meta['namespace']}/trainjobs/{meta['name']}"
                trainjob = self._kueue.admit(path, trainjob)
            own = jobs.get(meta["uid"], {})
            try:
                runtime = self._runtime(trainjob)
                self._create_jobs(trainjob, runtime, own)
                self._follow(trainjob, own, len(_replicated(runtime)))
            except Refused as error:
                # As in Trainer: no condition, only an event, and endless retries.
                self._warn(trainjob, str(error))

    def _create_jobs(self, trainjob, runtime, own):
        path = f"/apis/batch/v1/namespaces/{trainjob['metadata']['namespace']}/jobs"
        complete = {role for role, job in own.items() if "Complete" in held(job)}
        for replicated in _replicated(runtime):
            needs = {job["name"] for job in replicated.get("dependsOn", [])}
            if replicated["name"] not in own and needs <= complete:
                reply = self.api.request("POST", path, build(trainjob, runtime, replicated))
                if reply.status_code in (400, 422):
                    raise Refused(reply.json()["message"])

    def _runtime(self, trainjob):
        ref, namespace = trainjob["spec"]["runtimeRef"], trainjob["metadata"]["namespace"]
        scope = f"namespaces/{namespace}/" if ref["kind"] == "TrainingRuntime" else "cluster"
        runtime = self.api.get(f"{TRAINER}/{scope}trainingruntimes/{ref['name']}")
        if runtime is None:
            raise Refused(f'{ref["kind"]}.trainer.kubeflow.org "{ref["name"]}" not found')
        return runtime

    def _warn(self, trainjob, message):
        meta = trainjob["metadata"]
        if (meta["uid"], message) in self._reported:
            return
        subject = {key: meta[key] for key in ("name", "namespace", "uid")}
        event = {
            "metadata": {"generateName": f"{meta['name']}."},
            "involvedObject": {"kind": "TrainJob", "apiVersion": trainjob["apiVersion"], **subject},
            "type": "Warning",
            "reason": "TrainJobResourcesCreationFailed",
            "message": f"TrainJob resources reconciliation failed: {message}",
            "lastTimestamp": now(),
        }
        self.api.create(f"/api/v1/namespaces/{meta['namespace']}/events", event)
        self._reported.add((meta["uid"], message))

    def _follow(self, trainjob, own, expected):
        namespace, name = trainjob["metadata"]["namespace"], trainjob["metadata"]["name"]
        suspend = trainjob["spec"].get("suspend", False)
        failed = [job["metadata"]["name"] for job in own.values() if "Failed" in held(job)]
        condition = None
        if sum("Complete" in held(job) for job in own.values()) == expected:
            condition = ("Complete", "True", "AllJobsCompleted", "jobset completed successfully")
        elif failed:
            message = (
                f"jobset failed due to one or more job failures (first failed job: {failed[0]})"
            )
            condition = ("Failed", "True", "FailedJobs", message)
        for job in own.values():
            if not held(job) & {"Complete", "Failed"} and job["spec"]["suspend"] != suspend:
                path = f"/apis/batch/v1/namespaces/{namespace}/jobs/{job['metadata']['name']}"
                self.api.patch(path, {"spec": {"suspend": suspend}})
                condition = ("Suspended", str(suspend), "Suspended" if suspend else "Resumed", "")
        if condition:
            fields = dict(zip(("type", "status", "reason", "message"), condition, strict=True))
            status = {"status": {"conditions": [{**fields, "lastTransitionTime": now()}]}}
            self.finished_at[name] = time.time()
            self.api.patch(f"{TRAINER}/namespaces/{namespace}/trainjobs/{name}/status", status)


def _replicated(runtime):
    return runtime["spec"]["template"]["spec"]["replicatedJobs"]


def build(trainjob, runtime, replicated):
    """The Job that Trainer and JobSet would make of one of the runtime's jobs."""
    name, spec = trainjob["metadata"]["name"], trainjob["spec"]
    replicated = copy.deepcopy(replicated)
    job_name = f"{name}-{replicated['name']}-0"
    if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", f"{job_name}-0-xxxxx"):
        raise Refused(f'JobSet "{name}" is invalid: "{job_name}" must be an RFC 1035 label')
    template = replicated["template"]["spec"]["template"]
    for targets, patch in _patches(spec):
        known = {job["name"] for job in _replicated(runtime)}
        if not targets <= known:
            raise Refused("must not have replicated job that doesn't exist in the runtime")
        if replicated["name"] not in targets:
            continue
        for container in patch.get("spec", {}).get("containers", []):
            if container["name"] not in [c["name"] for c in template["spec"]["containers"]]:
                raise Refused("must not have container that doesn't exist in the runtime job")
            if container["name"] == "node" and container.get("env"):
                raise Refused("must not have envs for the node container")
        template = _merge(template, patch)

    nodes = 1
    ancestor = replicated["template"].get("metadata", {}).get("labels", {}).get(ANCESTOR, "")
    if given := spec.get("initializer", {}).get(ancestor.removesuffix("-initializer")):
        container = next(c for c in template["spec"]["containers"] if c["name"] == ancestor)
        env = [{"name": "STORAGE_URI", "value": given["storageUri"]}, *given.get("env", [])]
        container["env"] = _merge(container.get("env", []), env, "env")
        container["envFrom"] = [{"secretRef": given["secretRef"]}] if "secretRef" in given else []
    if ancestor == "trainer":
        policy = runtime["spec"].get("mlPolicy", {})
        nodes = spec.get("trainer", {}).get("numNodes", policy.get("numNodes", 1))
        container = next(c for c in template["spec"]["containers"] if c["name"] == "node")
        _apply_trainer(container, spec.get("trainer", {}), name, nodes, policy)
    labels = {"jobset-name": name, "replicatedjob-name": replicated["name"], "job-index": "0"}
    labels = {f"jobset.sigs.k8s.io/{key}": value for key, value in labels.items()}
    template = _merge(template, {"metadata": {"labels": labels}, "spec": {"subdomain": name}})
    template["spec"].setdefault("restartPolicy", "OnFailure")
    return {
        "metadata": {"name": job_name, "labels": labels, "ownerReferences": owned_by(trainjob)},
        "spec": {
            **replicated["template"]["spec"],
            "completionMode": "Indexed",
            "parallelism": nodes,
            "completions": nodes,
            "suspend": spec.get("suspend", False),
            "template": template,
        },
    }


def _patches(spec):
    targeted = [job["name"] for o in spec.get("podSpecOverrides", []) for job in o["targetJobs"]]
    if len(set(targeted)) < len(targeted):
        raise Refused("Duplicate value: targetJobs")
    for override in spec.get("podSpecOverrides", []):
        fields = {key: value for key, value in override.items() if key != "targetJobs"}
        yield {job["name"] for job in override["targetJobs"]}, {"spec": fields}
    for override in spec.get("podTemplateOverrides", []):
        fields = {key: value for key, value in override.items() if key != "targetJobs"}
        yield {job["name"] for job in override["targetJobs"]}, fields
    for patch in spec.get("runtimePatches", []):
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[\w./-]+", patch["manager"]):
            raise Refused("manager must be a domain-prefixed path")
        jobset = patch.get("trainingRuntimeSpec", {}).get("template", {})
        for job in jobset.get("spec", {}).get("replicatedJobs", []):
            yield {job["name"]}, job["template"]["spec"]["template"]


def _apply_trainer(container, trainer, name, nodes, policy):
    # Each replaces the runtime's on its own, so a new command keeps the runtime's args.
    container.update({key: trainer[key] for key in ("image", "command", "args") if key in trainer})
    if "resourcesPerNode" in trainer:
        container["resources"] = trainer["resourcesPerNode"]
    env = _merge(container.get("env", []), trainer.get("env", []), "env")
    first, port = f"{name}-node-0-0.{name}", str(free_ports(1)[0])
    index = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
    rank = {"valueFrom": {"fieldRef": {"fieldPath": index}}}
    if "jax" in policy:
        values = {"JAX_NUM_PROCESSES": str(nodes), "JAX_COORDINATOR_ADDRESS": f"{first}:{port}"}
        env += [{"name": "JAX_PROCESS_ID", **rank}, *_entries(values)]
    if "xgboost" in policy:
        values = {"DMLC_TRACKER_URI": first, "DMLC_TRACKER_PORT": port}
        env += [{"name": "DMLC_TASK_ID", **rank}, *_entries(values | {"DMLC_NUM_WORKER": nodes})]
    if "torch" in policy:
        requests = container.get("resources", {}).get("requests", {})
        cpu = str(requests.get("cpu", "1"))
        cores = math.ceil(float(cpu[:-1]) / 1000 if cpu.endswith("m") else float(cpu))
        auto = "auto" if any("gpu" in resource for resource in requests) else cores
        wiring = [
            {"name": "PET_NNODES", "value": str(nodes)},
            {"name": "PET_NPROC_PER_NODE", "value": str(trainer.get("numProcPerNode", auto))},
            {"name": "PET_NODE_RANK", **rank},
            {"name": "PET_MASTER_ADDR", "value": first},
            {"name": "PET_MASTER_PORT", "value": port},
        ]
        if {entry["name"] for entry in wiring} & {entry["name"] for entry in env}:
            raise Refused("must not have reserved envs")
        env += wiring
    container["env"] = env


def _entries(values):
    return [{"name": name, "value": str(value)} for name, value in values.items()]


def _merge(base, patch, key=None):
    """A strategic merge: some lists merge by a key, and the others are replaced."""
    if isinstance(base, dict) and isinstance(patch, dict):
        return {**base, **{name: _merge(base.get(name), patch[name], name) for name in patch}}
    if isinstance(base, list) and key in _MERGE_KEYS:
        merged = {item[_MERGE_KEYS[key]]: item for item in base}
        for item in patch:
            merged[item[_MERGE_KEYS[key]]] = _merge(merged.get(item[_MERGE_KEYS[key]]), item)
        return list(merged.values())
    return copy.deepcopy(patch)
