"""Stands in for the JobSet controller: a JobSet to its Service and its Jobs, and status back."""

import copy

from testbed.loop import held, owned_by, with_condition

ROOT = "/apis/jobset.x-k8s.io/v1alpha2"
_LABEL = "jobset.sigs.k8s.io/"


def path_of(jobset):
    meta = jobset["metadata"]
    return f"{ROOT}/namespaces/{meta['namespace']}/jobsets/{meta['name']}"


def sync(api, jobset, jobs, warn):
    """Return the JobSet as it is afterwards. `jobs` are its own."""
    if "deletionTimestamp" in jobset["metadata"] or held(jobset) & {"Completed", "Failed"}:
        return jobset
    name, namespace = jobset["metadata"]["name"], jobset["metadata"]["namespace"]
    spec, batch = jobset["spec"], f"/apis/batch/v1/namespaces/{namespace}/jobs"
    own = {job["metadata"]["labels"][f"{_LABEL}replicatedjob-name"]: job for job in jobs}
    active = [job for job in jobs if not held(job) & {"Complete", "Failed"}]
    if ending := _ending(spec, own):
        for job in active:
            api.delete(f"{batch}/{job['metadata']['name']}")
        return api.patch(f"{path_of(jobset)}/status", with_condition(jobset, *ending))
    if not jobs:
        service = {"clusterIP": "None", "publishNotReadyAddresses": True}
        service["selector"] = {f"{_LABEL}jobset-name": name}
        body = {"metadata": {"name": name, "ownerReferences": owned_by(jobset)}, "spec": service}
        api.request("POST", f"/api/v1/namespaces/{namespace}/services", body)
    for replicated in spec["replicatedJobs"]:
        is_due = all(_has(own.get(n["name"]), n["status"]) for n in replicated.get("dependsOn", []))
        if replicated["name"] not in own and is_due:
            reply = api.request("POST", batch, _job(jobset, replicated))
            if reply.status_code in (400, 422):
                warn(jobset, "JobCreationFailed", reply.json()["message"])
    for job in active:
        if job["spec"]["suspend"] != (suspend := spec.get("suspend", False)):
            api.patch(f"{batch}/{job['metadata']['name']}", {"spec": {"suspend": suspend}})
    return jobset


def _ending(spec, own):
    if failed := [job["metadata"]["name"] for job in own.values() if "Failed" in held(job)]:
        message = f"jobset failed due to one or more job failures (first failed job: {failed[0]})"
        return "Failed", "True", "FailedJobs", message
    targets = spec.get("successPolicy", {}).get("targetReplicatedJobs")
    names = targets or [job["name"] for job in spec["replicatedJobs"]]
    if all(_has(own.get(name), "Complete") for name in names):
        return "Completed", "True", "AllJobsCompleted", "jobset completed successfully"
    return None


def _has(job, status):
    if job is None or "Complete" in held(job):
        return job is not None
    return status == "Ready" and job["status"].get("ready", 0) >= job["spec"]["parallelism"]


def _job(jobset, replicated):
    name, spec = jobset["metadata"]["name"], copy.deepcopy(replicated["template"]["spec"])
    labels = {"jobset-name": name, "replicatedjob-name": replicated["name"], "job-index": "0"}
    labels = {_LABEL + key: value for key, value in labels.items()}
    spec["template"].setdefault("metadata", {}).setdefault("labels", {}).update(labels)
    spec["template"]["spec"]["subdomain"] = name
    meta = {"name": f"{name}-{replicated['name']}-0", "labels": labels}
    return {
        "metadata": {**meta, "ownerReferences": owned_by(jobset)},
        "spec": {**spec, "suspend": jobset["spec"].get("suspend", False)},
    }
