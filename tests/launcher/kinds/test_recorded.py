"""The Trainer stand-in, against what the real controllers made of the same jobs."""

import pytest
import yaml

from testbed import install, trainer_plugins
from testbed.controlplane import upstream

RECORDED = install.upstream_root().parent / "recorded"


def comparable(replicated):
    """Without what Kueue adds, and the empty fields that Go writes."""
    spec = replicated["template"]["spec"]
    for part, entries in spec["template"]["metadata"].items():
        kept = {k: v for k, v in entries.items() if not k.startswith("kueue.x-k8s.io/")}
        spec["template"]["metadata"][part] = kept
    for container in spec["template"]["spec"]["containers"]:
        container.setdefault("resources", {})
    return replicated["name"], replicated["replicas"], replicated.get("dependsOn"), spec


@pytest.mark.parametrize(
    "name", ["jax", "kueue-pods-ready-timeout", "mpi-1-node", "mpi-3-nodes", "xgboost-2-gpus"]
)
def test_the_stand_in_makes_the_same_jobset(name):
    if not RECORDED.is_dir():
        pytest.skip("the real controllers' objects are read from ../shared/recorded")
    text = (RECORDED / f"{name}.yaml").read_text().replace("\napiVersion:", "\n---\napiVersion:")
    job, real, *_ = filter(None, yaml.load_all(text, yaml.CSafeLoader))
    source = job["spec"]["runtimeRef"]["name"].replace("-", "_")
    runtime = upstream(f"runtimes/trainer-v2.3.0/{source}.yaml")
    # The recording had no registry and no sshd, so its runtimes had these changes.
    for each in runtime["spec"]["template"]["spec"]["replicatedJobs"]:
        (container,) = trainer_plugins.pod_of(each)["spec"]["containers"]
        container["image"] = "python:3"
        if container.pop("args", None):
            loop = 'trap "exit 0" TERM; echo sshd; while :; do sleep .2; done'
            container["command"] = ["sh", "-c", loop]

    trainer_plugins.validate(job, runtime, "v2.3.0")
    made = trainer_plugins.jobset_of(job, runtime)

    ours, theirs = (list(map(comparable, e["spec"]["replicatedJobs"])) for e in (made, real))
    assert ours == theirs
    for field in ("name", "labels", "ownerReferences"):
        assert made["metadata"][field] == real["metadata"][field]
    if name == "mpi-3-nodes":
        own = job["metadata"]["name"]
        hosts = [f"{own}-{pod}.{own} slots=1" for pod in ("node-0-0", "node-0-1", "launcher-0-0")]
        assert trainer_plugins.hostfile(job, runtime, made).splitlines() == hosts
