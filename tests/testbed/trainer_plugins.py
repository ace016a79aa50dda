"""What Trainer's webhook refuses, and the JobSet that its plugins make of a TrainJob.

It follows Trainer's source, traps included, and knows nothing of the launcher.
"""

import copy
import math
import re

from testbed.admission import Refused
from testbed.loop import owned_by

ANCESTOR = "trainer.kubeflow.org/trainjob-ancestor-step"
_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "volumes": "name",
    "env": "name",
    "imagePullSecrets": "name",
    "volumeMounts": "mountPath",
}
_INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
_RANK = {"valueFrom": {"fieldRef": {"fieldPath": _INDEX}}}
_RESERVED = {
    "torch": r"PET_(NNODES|NPROC_PER_NODE|NODE_RANK|MASTER_ADDR|MASTER_PORT)",
    "xgboost": r"DMLC_(TRACKER_URI|TRACKER_PORT|TASK_ID|NUM_WORKER)",
}


def pod_of(replicated):
    return replicated["template"]["spec"]["template"]


def _jobs(holder):
    return {job["name"]: job for job in holder["replicatedJobs"]}


def _containers(replicated):
    return {container["name"]: container for container in pod_of(replicated)["spec"]["containers"]}


def validate(trainjob, runtime, tag):
    spec, jobs = trainjob["spec"], _jobs(runtime["spec"]["template"]["spec"])
    for name in (f"{role}-initializer" for role in spec.get("initializer", {})):
        if name not in jobs or name not in _containers(jobs[name]):
            raise Refused(f"must have {name} job when trainJob is configured with it")
        mounts = [mount["name"] for mount in _containers(jobs[name])[name].get("volumeMounts", [])]
        if tag >= "v2.3" and "initializer" not in mounts:
            raise Refused(f"must have volumeMount with name - initializer in container {name}")
    for target, patch in _patches(spec):
        if target not in jobs:
            raise Refused("must not have replicated job that doesn't exist in the runtime")
        for container in patch.get("spec", {}).get("containers", []):
            if container["name"] not in _containers(jobs[target]):
                raise Refused("must not have container that doesn't exist in the runtime job")
            if container.get("env") and re.fullmatch(r"node|\w+-initializer", container["name"]):
                raise Refused(f"must not have envs for the {container['name']} container")
    for policy in _RESERVED.keys() & runtime["spec"].get("mlPolicy", {}).keys():
        for variable in spec.get("trainer", {}).get("env", []):
            if re.fullmatch(_RESERVED[policy], variable["name"]):
                raise Refused("must not have reserved envs")


def jobset_of(trainjob, runtime, tag="v2.3.0", port=29500):
    """With the defaults of JobSet's webhook."""
    name, given = trainjob["metadata"]["name"], trainjob["spec"]
    spec = copy.deepcopy(runtime["spec"]["template"]["spec"])
    policy, trainer = runtime["spec"].get("mlPolicy", {}), given.get("trainer", {})
    nodes = trainer.get("numNodes", policy.get("numNodes", 1))
    jobs = _jobs(spec)
    for target, patch in _patches(given):
        jobs[target]["template"]["spec"]["template"] = _merge(pod_of(jobs[target]), patch)
    for role, job in jobs.items():
        if not re.fullmatch(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?", f"{name}-{role}-0-0-xxxxx"):
            raise Refused(f'JobSet "{name}" is invalid: "{role}" must give an RFC 1035 label')
        ancestor = job["template"].get("metadata", {}).get("labels", {}).get(ANCESTOR, "")
        count = nodes if ancestor == "trainer" and "mpi" not in policy else 1
        if source := given.get("initializer", {}).get(ancestor.removesuffix("-initializer")):
            container = _containers(job)[ancestor]
            _add(container, {"STORAGE_URI": source["storageUri"]}, source.get("env", []))
            if "secretRef" in source:
                container["envFrom"] = [{"secretRef": source["secretRef"]}]
        is_worker = "mpi" in policy and role == "node"
        as_node = policy.get("mpi", {}).get("runLauncherAsNode")
        if is_worker:
            count = max(nodes - 1, 1) if as_node else nodes
        if "mpi" in policy and role in ("node", "launcher"):
            _mpi(job, name, policy["mpi"], _slots(trainer, policy["mpi"]))
        if ancestor == "trainer":
            # Each replaces the runtime's on its own, so a new command keeps the runtime's args.
            own = {key: trainer[key] for key in ("image", "command", "args") if key in trainer}
            _containers(job)["node"].update(own)
            _wire(_containers(job)["node"], trainer, name, nodes, policy, port)
        if ancestor == "trainer" or (is_worker and as_node and tag >= "v2.1"):
            container = _containers(job)["node"]
            _add(container, {}, trainer.get("env", []) * is_worker)
            if "resourcesPerNode" in trainer:
                kept = container.get("resources") if tag >= "v2.3" else None
                container["resources"] = _merge(kept, trainer["resourcesPerNode"])
        job["replicas"] = 1
        sizes = {"completionMode": "Indexed", "parallelism": count, "completions": count}
        job["template"]["spec"] |= sizes
        pod_of(job)["spec"].setdefault("restartPolicy", "OnFailure")
    meta = {part: given[part] for part in ("labels", "annotations") if part in given}
    for patch in given.get("runtimePatches", []):
        meta = _merge(meta, _patched(patch).get("metadata", {}))
    return {
        "apiVersion": "jobset.x-k8s.io/v1alpha2",
        "kind": "JobSet",
        "metadata": {**meta, "name": name, "ownerReferences": owned_by(trainjob)},
        "spec": {**spec, "suspend": given.get("suspend", False)},
    }


def hostfile(trainjob, runtime, jobset):
    """In the order of the runtime's jobs, which in the stock runtimes ends with the launcher."""
    name, mpi = trainjob["metadata"]["name"], runtime["spec"]["mlPolicy"]["mpi"]
    slots = _slots(trainjob["spec"].get("trainer", {}), mpi)
    return "".join(
        f"{name}-{role}-0-{index}.{name} slots={slots}\n"
        for role, job in _jobs(jobset["spec"]).items()
        if role == "node" or (role == "launcher" and mpi.get("runLauncherAsNode"))
        for index in range(job["template"]["spec"]["completions"])
    )


def _gpus(resources):
    """The first resource whose name has that word, so MIG slices do not count."""
    amounts = resources.get("limits", {}) | resources.get("requests", {})
    return next((int(amount) for name, amount in amounts.items() if "gpu" in name.lower()), 0)


def _slots(trainer, mpi):
    default = max(mpi.get("numProcPerNode", 1), 1)
    automatic = _gpus(trainer.get("resourcesPerNode", {})) if default == 1 else 0
    return trainer.get("numProcPerNode") or automatic or default


def _mpi(job, name, mpi, slots):
    pod, container = pod_of(job)["spec"], _containers(job)["node"]
    keys = [("ssh-privatekey", 0o640, "id_rsa"), ("ssh-publickey", 0o644, "id_rsa.pub")]
    keys.append(("ssh-publickey", 0o644, "authorized_keys"))
    items = [dict(zip(("key", "mode", "path"), row, strict=True)) for row in keys]
    secret = {"defaultMode": 0o400, "items": items, "secretName": f"{name}-mpi-ssh-auth"}
    pod.setdefault("volumes", []).append({"name": "mpi-ssh-auth", "secret": secret})
    path = mpi.get("sshAuthMountPath", "/root/.ssh")
    container.setdefault("volumeMounts", []).append({"name": "mpi-ssh-auth", "mountPath": path})
    if job["name"] != "launcher":
        return
    items = [{"key": "hostfile", "mode": 0o444, "path": "hostfile"}]
    source = {"items": items, "name": f"{name}-mpi-hostfile"}
    pod["volumes"].append({"name": "mpi-hostfile", "configMap": source})
    container["volumeMounts"].append({"name": "mpi-hostfile", "mountPath": "/etc/mpi"})
    settings = {
        "orte_default_hostfile": "/etc/mpi/hostfile",
        "orte_keep_fqdn_hostnames": "true",
        "orte_set_default_slots": slots,
        "plm_rsh_args": "-o ConnectionAttempts=10",
    }
    _add(container, {f"OMPI_MCA_{key}": value for key, value in settings.items()})


def _wire(container, trainer, name, nodes, policy, port):
    first = f"{name}-node-0-0.{name}"
    resources = trainer.get("resourcesPerNode", container.get("resources", {}))
    if "jax" in policy:
        values = {"JAX_NUM_PROCESSES": nodes, "JAX_PROCESS_ID": _RANK}
        _add(container, values | {"JAX_COORDINATOR_ADDRESS": f"{first}:{port}"})
    _add(container, {}, trainer.get("env", []))
    if "xgboost" in policy:
        values = {"DMLC_TRACKER_URI": first, "DMLC_TRACKER_PORT": port, "DMLC_TASK_ID": _RANK}
        _add(container, values | {"DMLC_NUM_WORKER": nodes * max(_gpus(resources), 1)})
    if "torch" in policy:
        cpu = str(resources.get("requests", {}).get("cpu", "1"))
        cores = math.ceil(float(cpu[:-1]) / 1000 if cpu.endswith("m") else float(cpu))
        procs = trainer.get("numProcPerNode", "auto" if _gpus(resources) else cores)
        values = {"PET_NNODES": nodes, "PET_NPROC_PER_NODE": procs, "PET_NODE_RANK": _RANK}
        _add(container, values | {"PET_MASTER_ADDR": first, "PET_MASTER_PORT": port})
    if policy.keys() & {"jax", "xgboost", "torch"}:
        container.setdefault("ports", []).append({"containerPort": port, "protocol": "TCP"})


def _add(container, values, entries=()):
    own = [{"name": k, **(v if v is _RANK else {"value": str(v)})} for k, v in values.items()]
    merged = {entry["name"]: entry for entry in (*container.get("env", []), *own, *entries)}
    container["env"] = list(merged.values())


def _patched(patch):
    return patch.get("trainingRuntimeSpec", {}).get("template", {})


def _patches(spec):
    targeted = [job["name"] for o in spec.get("podSpecOverrides", []) for job in o["targetJobs"]]
    if len(set(targeted)) < len(targeted):
        raise Refused("Duplicate value: targetJobs")
    for field in ("podSpecOverrides", "podTemplateOverrides"):
        for override in spec.get(field, []):
            fields = {key: value for key, value in override.items() if key != "targetJobs"}
            patch = {"spec": fields} if field == "podSpecOverrides" else fields
            yield from ((job["name"], patch) for job in override["targetJobs"])
    for patch in spec.get("runtimePatches", []):
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9.]*[a-z0-9])?/[\w./-]+", patch["manager"]):
            raise Refused("manager must be a domain-prefixed path")
        for job in _patched(patch).get("spec", {}).get("replicatedJobs", []):
            yield job["name"], job.get("template", {}).get("spec", {}).get("template", {})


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
