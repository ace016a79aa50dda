"""What the cluster does to a job restarts it, or only delays it. Its own errors end it."""

import contextlib
import time

import pytest
import requests

from helpers import cli
from messages import (
    AWAITS_QUOTA,
    DELETED,
    EVICTED,
    JOB_CREATED,
    PREEMPTED,
    SUSPENDED,
    WARNING,
    assert_error,
    assert_line,
    lines_with,
    restarting,
    waiting,
)
from testbed.servers import until
from testbed.step import GATE
from testbed.work import ddp


def running_pod(namespace, index=0):
    return namespace.cluster.kubelet.find(
        namespace.name, namespace.pods()[index]["metadata"]["name"]
    )


@pytest.mark.parametrize(
    "runtime", ["torch-distributed", pytest.param("kfp-trainjob", marks=pytest.mark.slow)]
)
def test_an_evicted_node_restarts_the_job_though_its_peer_crashes(runtime, namespace, step):
    namespace.apply(namespace.manifests("runtime"))
    running = step(code=ddp, num_nodes=2, runtime=runtime).start()
    running.expect("] started", times=2)
    namespace.evict(namespace.pods()[1])
    running.expect(restarting(1, 2, "node 1", EVICTED))
    namespace.open_gate()

    assert_line(running.finish(0), WARNING, "KFP_TRAINJOB_OUTPUT_DIR")
    assert [job["metadata"]["name"][-2:] for job in namespace.jobs_ever()] == ["-0", "-1"]
    until(lambda: not namespace.leftovers(lease=False), 20)


def test_the_real_scheduler_preempts_it_and_it_waits_for_the_gpus(namespace, step):
    assert namespace.cluster.kubelet
    running = step(GATE, resources_per_node={"gpu": 4}).start()
    running.expect("[node 0] started")
    urgent = {"metadata": {"name": namespace.name}, "value": 1000}
    namespace.api.create("/apis/scheduling.k8s.io/v1/priorityclasses", urgent)
    container = {"name": "main", "image": "python:3", "command": ["sleep", "600"]}
    container["resources"] = {"limits": {"nvidia.com/gpu": 4}}
    spec = {"priorityClassName": namespace.name, "containers": [container]}

    def admitted():  # Admission learns of the class a moment later.
        with contextlib.suppress(requests.HTTPError):
            pod = {"metadata": {"name": "urgent"}, "spec": spec}
            return namespace.api.create(f"{namespace.core}/pods", pod)

    until(admitted)

    running.expect(restarting(1, 2, "node 0", PREEMPTED))
    running.expect(waiting("nvidia.com/gpu", "resources_per_node"))
    namespace.api.delete(f"{namespace.core}/pods/urgent", gracePeriodSeconds=0)
    namespace.open_gate()
    running.finish(0)


def test_restarts_are_counted_across_a_restart_of_the_step(namespace, step):
    train = step(GATE, max_restarts=1)
    first = train.start()
    first.expect("[node 0] started")
    namespace.api.delete(f"{namespace.core}/pods/{namespace.pods()[0]['metadata']['name']}")
    first.expect(restarting(1, 1, "node 0", DELETED))
    first.expect("[node 0] started", times=2)
    first.kill()

    second = train.start()
    second.expect("[node 0] started")
    namespace.evict(namespace.pods()[-1])
    second.finish(1)
    assert_error(second.log, EVICTED, "1 restart", "max_restarts")
    assert len(namespace.jobs_ever()) == 2


def test_a_kubelets_eviction_restarts_it_unless_the_pod_passed_its_own_limit(namespace, step):
    running = step(GATE).start()
    running.expect("[node 0] started")
    running_pod(namespace).eviction = "The node was low on resource: memory."
    running.expect(restarting(1, 2, "node 0", EVICTED))
    running.expect("[node 0] started", times=2)
    running_pod(namespace, -1).eviction = 'Usage of EmptyDir volume "shm" exceeds the limit "1Gi".'
    log = running.finish(1)
    assert "exceeds the limit" in log
    assert_error(log, EVICTED, "/dev/shm")


def test_suspend_and_resume_end_in_success_and_cost_no_restart(namespace, step, tmp_path):
    running = step(code=ddp, num_nodes=2, max_restarts=0).start()
    running.expect("] started", times=2)
    name, env = namespace.jobs()[0]["metadata"]["name"], {"KUBECONFIG": str(namespace.kubeconfig)}
    cli("jobs", "suspend", name, cwd=tmp_path, env=env)
    running.expect(waiting(SUSPENDED), 10)
    until(lambda: not namespace.pods(), 45)
    cli("jobs", "resume", name, cwd=tmp_path, env=env)
    running.expect("] started", times=4)
    namespace.open_gate()

    assert_line(running.finish(0), WARNING, "KFP_TRAINJOB_OUTPUT_DIR")
    assert len(namespace.jobs_ever()) == 1


def test_time_in_kueue_is_free_before_and_after_a_preemption(namespace, step):
    kueue = namespace.cluster.kueue
    kueue.closed.add(namespace.name)
    limits = {"timeout": 5, "startup_timeout": 5, "max_restarts": 0}
    running = step(GATE, queue="team-a", priority="high", **limits).start()
    running.expect(JOB_CREATED)
    running.expect(waiting(AWAITS_QUOTA, "team-a"), 10)
    time.sleep(6)
    kueue.closed.clear()
    running.expect("[node 0] started")
    kueue.closed.add(namespace.name)
    running.expect(waiting("Kueue", PREEMPTED, "team-a"), 10)
    until(lambda: not namespace.pods(), 20)
    namespace.open_gate()
    kueue.closed.clear()
    log = running.finish(0)

    assert len(lines_with(log, AWAITS_QUOTA)) == 1
    assert "insufficient unused quota for nvidia.com/gpu" in log
    (job,) = namespace.jobs_ever()
    assert job["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] == "high"
