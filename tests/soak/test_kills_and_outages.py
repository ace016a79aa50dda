"""What takes minutes: `make soak`."""

import random
import signal
import time

import pytest

from messages import API_TROUBLE, JOB_RUNNING, MACHINE_LOST, MACHINE_SILENT, restarting, waiting
from testbed.kubelet import Kubelet
from testbed.servers import until
from testbed.step import GATE


@pytest.fixture(scope="module")
def calls_of_a_run():
    return []


@pytest.mark.parametrize("seed", range(20))
def test_a_step_killed_at_any_point_has_one_job(seed, namespace, proxy, step, calls_of_a_run):
    """Each seed takes a twentieth of a run's API calls, and kills soon after one of those."""
    script = "echo started; sleep 2; echo finished"
    if not calls_of_a_run:
        step(script, num_nodes=2, site={"lease_seconds": 60}).start().finish(0)
        calls_of_a_run += proxy.calls
    train, known = step(script, num_nodes=2, site={"lease_seconds": 60}), namespace.jobs_ever()
    chance, made = random.Random(seed), []
    point = int((seed + chance.random()) / 20 * len(calls_of_a_run))

    def kill_there(call):
        made.append(call)
        if len(made) == point + 1 or call.matches("DELETE", "configmaps"):
            proxy.done = lambda _: None
            time.sleep(chance.choice([0, 0.05, 0.5]))
            print(f"killed after call {len(made)}: {call.method} {call.path}")
            train.kill()

    proxy.done = kill_there
    train.start().finish(-signal.SIGKILL)
    train.start().finish(0)

    assert len(namespace.jobs_ever()) == len(known) + 1
    assert train.outputs["checkpoint_uri"].endswith("/final")
    until(lambda: not namespace.leftovers(lease=False), 20)


def test_the_default_lease_removes_all_within_15_s_of_its_end(namespace, step):
    running = step(GATE, num_nodes=2, site={"lease_seconds": 300}).start()
    running.expect("] started", times=2)
    running.kill()
    killed = time.monotonic()
    until(lambda: not namespace.leftovers(), 300 + 15)
    print(f"all was gone {time.monotonic() - killed:.1f} s after the kill")


def test_an_api_server_that_is_down_for_30_s(namespace, step):
    plane = namespace.cluster.plane
    running = step(GATE, num_nodes=2, site={"lease_seconds": 300}, max_restarts=0).start()
    running.expect("] started", times=2)
    plane.api_server.stop()
    try:
        running.expect(waiting(API_TROUBLE), 10)
        time.sleep(30)
    finally:
        plane.api_server.start()
        plane.wait_for("/readyz")
    running.expect(JOB_RUNNING)
    namespace.open_gate()
    log = running.finish(0)

    assert (log.count("] started"), log.count("] finished")) == (2, 2)
    assert len(namespace.jobs_ever()) == 1


def test_a_lost_machine_restarts_the_job_on_another(namespace, step):
    cluster = namespace.cluster
    doomed = Kubelet(cluster.plane, cluster.kubelet.images, cluster.folder / "b", "node-b").start()
    there = {"key": "kubernetes.io/hostname", "operator": "In", "values": ["node-b"]}
    wish = [{"weight": 100, "preference": {"matchExpressions": [there]}}]
    impatient = {"key": "node.kubernetes.io/unreachable", "operator": "Exists"}
    running = step(
        GATE,
        grace_period=10,  # The next attempt waits that long for a pod that never reports its end.
        affinity={"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": wish}},
        tolerations=[{**impatient, "effect": "NoExecute", "tolerationSeconds": 10}],
    ).start()
    try:
        running.expect("[node 0] started")
        assert namespace.pods()[0]["spec"]["nodeName"] == "node-b"
        doomed.stop()
        running.expect(waiting("node 0", MACHINE_SILENT), 120)
        running.expect(restarting(1, 2, "node 0", MACHINE_LOST))
        namespace.open_gate()
        assert "[node 0] finished" in running.finish(0)
    finally:
        namespace.api.delete("/api/v1/nodes/node-b")
