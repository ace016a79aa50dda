"""Why a job waits, and why it failed. The scheduler, the quota and Pod Security are real."""

import pytest

from testbed.kubelet import NODE
from testbed.servers import until
from testbed.step import GATE
from testbed.work import fill_shared_memory, raise_and_exit_late


def gives_up(train, cause, evidence, fix):
    """Said once within 10 s, and again as the verdict when the start-up limit has passed."""
    running = train.start()
    running.expect("Created TrainJob")
    running.expect(f"Waiting: {cause}", 10)
    *earlier, seen, verdict = running.finish(1).splitlines()
    assert sum(f"Waiting: {cause}" in line for line in earlier) == 1
    assert seen.startswith("Seen: ")
    assert evidence in seen
    assert f"it did not start within 4 s: {cause}" in verdict
    assert fix in verdict


@pytest.mark.parametrize(
    ("arguments", "cause", "evidence", "fix"),
    [
        (
            {"resources_per_node": {"gpu": 64}},
            "no machine can take the job's pods: too little free nvidia.com/gpu",
            "Insufficient nvidia.com/gpu",
            "Lower resources_per_node",
        ),
        (
            {"node_selector": {"gpu": "h900"}},
            "no machine can take the job's pods: no match for the node selector",
            "didn't match Pod's node affinity/selector",
            "Check",
        ),
        (
            {"image": "images.example/typo:1"},
            "the image images.example/typo:1 cannot be pulled",
            "Failed to pull image",
            "pull_secrets",
        ),
        (
            {"secret_env": {"TOKEN": "hub/token"}},
            "the Secret hub does not exist",
            'secret "hub" not found',
            "Create it",
        ),
        (
            {"mounts": {"/config": "configmap://settings"}},
            "the ConfigMap settings does not exist",
            "MountVolume.SetUp failed",
            "Create it",
        ),
        (
            {"service_account": "nobody"},
            "the ServiceAccount nobody does not exist",
            "error looking up service account",
            "correct service_account",
        ),
    ],
    ids=["gpus", "selector", "image", "secret", "configmap", "account"],
)
def test_a_setting_that_the_cluster_cannot_meet(arguments, cause, evidence, fix, step):
    gives_up(step("true", startup_timeout=4, **arguments), cause, evidence, fix)


def test_a_taint_and_then_the_next_reason_and_then_none(namespace, step):
    assert namespace.cluster.kubelet
    node = f"/api/v1/nodes/{NODE}"
    namespace.api.patch(node, {"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}})
    try:
        running = step(GATE, secret_env={"TOKEN": "hub/token"}).start()
        running.expect("a taint that the job does not tolerate. Add it to tolerations.")
    finally:
        namespace.api.patch(node, {"spec": {"taints": None}})
    running.expect("Waiting: the Secret hub does not exist", 15)
    namespace.add_secret("hub", {"other": "x"})
    running.expect("Waiting: the Secret hub has no key token", 10)
    namespace.api.patch(f"{namespace.core}/secrets/hub", {"stringData": {"token": "x"}})
    running.expect("The job is running.", 10)
    namespace.open_gate()
    running.finish(0)


def test_a_missing_claim_that_the_account_could_not_check(namespace, step):
    namespace.revoke("persistentvolumeclaims")
    train = step("true", startup_timeout=4, mounts={"/data": "pvc://typo"})
    gives_up(train, "the PVC typo does not exist", '"typo" not found', "Create it")
    assert "note: The claims check was skipped." in train.started[0].log


def test_an_unbound_claim(namespace, step):
    options = ("pvc", "--storage-class", "absent")
    namespace.apply(namespace.manifests(*options).replace("name: models", "name: data"))
    train = step("true", startup_timeout=4, mounts={"/data": "pvc://data"})
    gives_up(train, "a PVC is not bound to a volume", '"absent" not found', "storage class")


def test_a_resource_quota(namespace, step):
    quotas = f"{namespace.core}/resourcequotas"
    namespace.api.create(quotas, {"metadata": {"name": "small"}, "spec": {"hard": {"pods": "1"}}})
    until(lambda: namespace.api.get(f"{quotas}/small")["status"])
    train = step(GATE, startup_timeout=4, num_nodes=2)
    gives_up(train, "the ResourceQuota small does not allow", "limited: pods=1", "Lower num_nodes")


def test_pod_security_refuses_the_stock_runtime_and_admits_the_shipped_ones(namespace, step):
    restricted = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}
    namespace.api.patch(namespace.core, restricted)
    train = step("true", startup_timeout=4)
    gives_up(train, "Pod Security refuses", '"restricted:latest"', "kfp-trainjob manifests")

    namespace.apply(namespace.manifests("runtime"))
    assert "[node 0] 1000" in step("id -u", runtime="kfp-trainjob").start().finish(0)


def test_a_jobset_that_is_never_created(namespace, step):
    namespace.add_runtime("odd", lambda _, __, pod: pod.update(restartPolicy="Always"))
    assert namespace.cluster.trainer
    train = step("true", startup_timeout=4, runtime="odd")
    gives_up(
        train, "Trainer cannot create the job's JobSet", "restartPolicy", "Correct the runtime"
    )


def test_a_job_without_pods_or_events_waits_and_claims_nothing(namespace, step):
    namespace.cluster.trainer.ignored.add(namespace.name)
    running = step("true").start()
    running.expect("Created TrainJob")
    running.expect("Waiting: the job's pods have not been created. If this lasts, check", 10)
    namespace.cluster.trainer.ignored.clear()
    running.finish(0)


def test_out_of_memory_is_the_cause_and_not_the_peer_that_follows(namespace, step):
    kubelet = namespace.cluster.kubelet
    running = step(GATE, num_nodes=2).start()
    running.expect("] started", times=2)
    pods = [kubelet.find(namespace.name, pod["metadata"]["name"]) for pod in namespace.pods()]
    pods[0].runs[0].kill()
    pods[1].runs[0].kill("OOMKilled")
    running.finish(1)
    assert "node 1 exited with code 137. It ran out of memory" in running.last_line
    assert "Raise memory in resources_per_node" in running.last_line


def test_a_full_dev_shm(step):
    small = {"name": "kfp-trainjob-shm", "emptyDir": {"sizeLimit": "1Mi"}}
    running = step(code=fill_shared_memory, patch={"pod": {"spec": {"volumes": [small]}}}).start()
    running.finish(1)
    assert "Shared memory (/dev/shm) is full." in running.last_line


def test_a_rendezvous_that_times_out_names_the_node_that_never_came(namespace, step):
    assert namespace.cluster.kubelet
    short = {"PET_RDZV_CONF": "timeout=2"}
    train = step(command=["true"], num_nodes=2, resources_per_node={"gpu": 3}, env=short)
    running = train.start()
    running.finish(1)
    assert "The rendezvous timed out" in running.last_line
    assert "Meanwhile, no machine can take the job's pods" in running.last_line


def test_a_job_that_makes_no_progress_is_told_of_and_then_stopped(step):
    running = step(GATE, stall_timeout=4).start()
    *earlier, seen, verdict = running.finish(1).splitlines()
    assert "Waiting: the job shows no progress: no node has printed a line for 2 s" in earlier[-1]
    assert seen == "Seen: The last line was: [node 0] started 0"
    assert "no node has printed a line for 4 s" in verdict


def test_a_late_traceback_wins_over_the_echo_that_made_the_job_give_up(namespace, step):
    namespace.apply(namespace.manifests("runtime"))
    running = step(code=raise_and_exit_late, num_nodes=2, runtime="kfp-trainjob").start()
    assert running.finish(1).splitlines()[-2] == "ValueError: the real cause"
    assert len(namespace.jobs_ever()) == 1
