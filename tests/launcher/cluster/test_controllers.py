"""What Kueue, Trainer and JobSet do to a job, besides running it."""

import os

import pytest
import yaml

from helpers import write
from kfp_trainjob.launcher.cluster.lease import Lease
from kfp_trainjob.launcher.kube.client import Api
from messages import WARNING, assert_error, assert_line, restarting
from testbed.controlplane import upstream
from testbed.images import LAUNCHER_IMAGE
from testbed.servers import until
from testbed.step import GATE


@pytest.fixture
def kueue(namespace):
    os.environ["KUBECONFIG"] = str(namespace.kubeconfig)
    return namespace.cluster.kueue


def manifest(folder, script):
    trainer = {"image": "python:3", "command": ["sh", "-c", script]}
    job = {"apiVersion": "trainer.kubeflow.org/v1alpha1", "kind": "TrainJob"}
    job["spec"] = {"runtimeRef": {"name": "torch-distributed"}, "trainer": trainer}
    return write(folder, "job.yaml", yaml.safe_dump({**job, "metadata": {"name": "mine"}}))


def add_runtime(namespace, name):
    runtime = upstream(f"runtimes/trainer-v2.3.0/{name}.yaml") | {"kind": "TrainingRuntime"}
    for job in runtime["spec"]["template"]["spec"]["replicatedJobs"]:
        (container,) = job["template"]["spec"]["template"]["spec"]["containers"]
        container["image"] = "python:3"
        if container.pop("args", None):  # In place of sshd.
            container["command"] = ["sh", "-c", 'trap "exit 0" TERM; sleep 600 & wait']
    return namespace.api.create(f"{namespace.trainer}/trainingruntimes", runtime)["metadata"][
        "name"
    ]


def test_startup_time_adds_up_across_kueues_evictions(kueue, namespace, step):
    kueue.pods_ready_timeout[namespace.name] = 1.5
    running = step("true", image="images.example/typo:1", queue="a", startup_timeout=4).start()
    assert_error(running.finish(1, 45), "startup_timeout", "images.example/typo:1")


def test_a_priority_class_that_does_not_exist_ends_the_wait(kueue, step):
    running = step("true", queue="a", priority="typo", startup_timeout=1).start()
    assert_error(running.finish(1, 30), "startup_timeout", "WorkloadPriorityClass", "typo")


def test_a_lease_in_a_blocked_default_queue_is_renewed_and_runs_out(kueue, namespace):
    kueue.has_default.add(namespace.name)
    kueue.closed.add(namespace.name)
    lease = Lease(Api(), "train-a", 60, {})
    lease.take()
    assert lease.owners
    owned = {"metadata": {"name": "train-a-0", "ownerReferences": lease.owners}}
    namespace.api.create(f"{namespace.core}/configmaps", owned)
    lease.usage.restarts = 1
    lease.record_success(60)

    later = Lease(Api(), "train-a", 60, {})
    later.take()
    assert (later.owners, later.usage.restarts) == (lease.owners, 1)
    assert len(namespace.leftovers()) == 2
    later.record_success(1)
    until(lambda: not namespace.leftovers(), 20)


def test_a_job_whose_lease_is_suspended_is_stopped_and_gets_another(kueue, namespace, step):
    running = step(GATE, site={"lease_seconds": 10}).start()
    running.expect("[node 0] started")
    (lease,) = namespace.jobs()[0]["metadata"]["ownerReferences"]
    namespace.api.patch(f"{namespace.batch}/jobs/{lease['name']}", {"spec": {"suspend": True}})
    running.expect(restarting(1, 2, "lease", "suspended"), 20)
    namespace.open_gate()
    running.finish(0)
    assert len({job["metadata"]["ownerReferences"][0]["uid"] for job in namespace.jobs_ever()}) == 2


def test_grace_period_is_kept_from_a_default_queue(kueue, namespace, step):
    kueue.has_default.add(namespace.name)
    train = step('echo "$KFP_TRAINJOB_GRACE_SECONDS s"', grace_period=300, startup_timeout=15)
    log = train.start().finish(0)
    assert_line(log, WARNING, "grace_period", "terminationGracePeriodSeconds", "runtime")
    assert "[node 0] 30 s" in log


def test_the_commit_job_gets_the_steps_queue(kueue, namespace, step, tmp_path):
    kueue.takes_all.add(namespace.name)
    path = manifest(tmp_path, "echo 1 > {{kfp_trainjob.output_dir}}/result")
    site = {"images": {"launcher": LAUNCHER_IMAGE}}
    step(manifest=path, queue="team-a", site=site).start().finish(0, 60)
    assert [path.read_text() for path in namespace.claim_folder().rglob("final/result")] == ["1\n"]


def test_no_program_starts_again_after_the_lease_has_run_out(kueue, namespace, step, tmp_path):
    script = f"echo once >> /kfp-trainjob/output/starts; {GATE}"
    running = step(manifest=manifest(tmp_path, script), site={"lease_seconds": 60}).start()
    running.expect("[node 0] started")
    running.kill()
    (job,), (old,) = namespace.jobs(), namespace.pods()
    path = f"{namespace.trainer}/trainjobs/{job['metadata']['name']}"
    # It holds open the moment in which Trainer makes the JobSet again.
    namespace.api.patch(path, {"metadata": {"finalizers": ["example.com/slow"]}})
    lease = f"{namespace.batch}/jobs/{job['metadata']['ownerReferences'][0]['name']}"
    namespace.api.patch(lease, {"spec": {"activeDeadlineSeconds": 1}})

    def new_state():
        pods = [pod for pod in namespace.pods() if pod["metadata"]["uid"] != old["metadata"]["uid"]]
        return next((s["state"] for p in pods for s in p["status"].get("containerStatuses", [])), 0)

    try:
        assert list(until(new_state, 30)) == ["waiting"]
    finally:
        namespace.api.patch(path, {"metadata": {"finalizers": None}})
    assert [path.read_text() for path in namespace.claim_folder().rglob("starts")] == ["once\n"]


def test_xgboost_gets_a_worker_for_each_gpu(kueue, namespace, step):
    script = (
        'echo "$DMLC_NUM_WORKER $CUDA_VISIBLE_DEVICES" > "$KFP_TRAINJOB_OUTPUT_DIR/$DMLC_TASK_ID"'
    )
    runtime = add_runtime(namespace, "xgboost_distributed")
    size = {
        "num_nodes": 2,
        "resources_per_node": {"gpu": 2},
        "env": {"CUDA_VISIBLE_DEVICES": "4,5"},
    }
    step(command=["sh", "-c", script], runtime=runtime, **size).start().finish(0)
    found = {path.name: path.read_text() for path in namespace.claim_folder().rglob("final/[0-9]")}
    assert found == {"0": "4 4\n", "1": "4 5\n", "2": "4 4\n", "3": "4 5\n"}


def test_an_mpi_job_is_kept_though_its_runtime_has_gone(kueue, namespace, step, call):
    runtime = add_runtime(namespace, "deepspeed_distributed")
    script = f"cat /etc/mpi/hostfile; {GATE}"
    running = step(script, runtime=runtime, num_nodes=2, keep_job=True).start()
    running.expect("[launcher] started")
    namespace.api.delete(f"{namespace.trainer}/trainingruntimes/{runtime}")
    namespace.open_gate()
    log = running.finish(0)

    (job,) = namespace.jobs()
    name, (lease,) = job["metadata"]["name"], job["metadata"]["ownerReferences"]
    assert f"[launcher] {name}-launcher-0-0.{name} slots=1" in log
    spec = namespace.api.get(f"{namespace.batch}/jobs/{lease['name']}")["spec"]
    assert "ttlSecondsAfterFinished" not in spec
    call("jobs", "delete", name)
    until(lambda: not namespace.leftovers(), 20)


def test_a_quick_resume_waits_for_the_old_pods(kueue, namespace, step, call):
    running = step(GATE.replace('"exit 143"', '"sleep 2; exit 143"')).start()
    running.expect("[node 0] started")
    name, (old,) = namespace.jobs()[0]["metadata"]["name"], namespace.pods()
    call("jobs", "suspend", name)
    until(lambda: "deletionTimestamp" in namespace.pods()[0]["metadata"])
    call("jobs", "resume", name)
    alive = [pod for pod in namespace.pods() if pod["status"]["phase"] == "Running"]
    assert old["metadata"]["uid"] not in [pod["metadata"]["uid"] for pod in alive]
    namespace.open_gate()
    running.finish(0)
