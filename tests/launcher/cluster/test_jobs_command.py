"""`kfp-trainjob jobs`, as the account with the shipped Role."""

import json
import os

import pytest
import yaml

from helpers import COMMAND, write
from kfp_trainjob.client.cli.main import main
from messages import (
    DELETED,
    NOT_SUSPENDED,
    SUSPENDED,
    assert_error,
    assert_line,
    assert_names,
    suggests,
    waiting,
)
from testbed.servers import until
from testbed.step import GATE


@pytest.fixture
def jobs(namespace, capsys):
    os.environ["KUBECONFIG"] = str(namespace.kubeconfig)

    def jobs(*arguments, status=0):
        capsys.readouterr()
        assert main(["jobs", *map(str, arguments)]) == status
        printed = capsys.readouterr()
        if status:
            return printed.err
        return json.loads(printed.out) if "--json" in arguments else printed.out

    return jobs


def test_a_running_job_is_listed_shown_and_followed(namespace, step, jobs, start):
    assert namespace.cluster.kubelet
    train = step(GATE, num_nodes=2, resources_per_node={"gpu": 2})
    running = train.start()
    running.expect("] started", times=2)

    (row,) = jobs("list", "--json")
    name = row["name"]
    assert (row["state"], row["nodes"], row["run"]) == ("Running", 2, train.run_id)
    assert jobs("list").splitlines()[1].split()[:4] == [name, "TrainJob", "Running", "2"]
    nodes = [(p["node"], p["state"], p["devices"]) for p in jobs("status", name, "--json")["pods"]]
    assert nodes == [(node, "Running", {"nvidia.com/gpu": "2"}) for node in (0, 1)]
    assert jobs("status", name).count("nvidia.com/gpu") == 2
    assert jobs("logs", name, "--node", 1) == "[node 1] started 1\n"
    assert_error(jobs("logs", name, "--node", 2, status=2), "node 2", 0, 1)
    assert_error(jobs("status", name[:-2], status=2), suggests(name))

    following = start(COMMAND, "jobs", "logs", "-f", name)
    following.expect("] started", times=2)
    namespace.open_gate()
    assert following.finish(0).count("] finished") == 2
    running.finish(0)


def test_status_says_why_a_job_waits_and_delete_fails_its_step(namespace, step, jobs):
    running = step("true", resources_per_node={"gpu": 64}).start()
    running.expect(waiting("nvidia.com/gpu"))
    (row,) = jobs("list", "--json")
    assert row["state"] == "Starting"
    assert_line(jobs("status", row["name"]), "nvidia.com/gpu", "resources_per_node")

    assert_names(jobs("delete", row["name"]), DELETED, row["name"])
    assert_error(running.finish(1), row["name"], DELETED)
    until(lambda: jobs("list", "--json") == [], 20)


def test_a_queued_job_is_suspended_through_its_workload(namespace, step, jobs):
    assert namespace.cluster.kueue
    running = step(GATE, queue="team-a").start()
    running.expect("[node 0] started")
    name = jobs("list", "--json")[0]["name"]
    assert_names(jobs("resume", name), name, NOT_SUSPENDED)
    assert_error(jobs("suspend", name, status=1), "patch", "workloads.kueue.x-k8s.io")

    namespace.api.write_kubeconfig(namespace.kubeconfig, namespace=namespace.name)
    jobs("suspend", name)
    resume = f"kfp-trainjob jobs resume {name} -n {namespace.name}"
    running.expect(waiting(SUSPENDED, "Workload", resume), 10)
    assert jobs("status", name, "--json")["state"] == "Suspended"
    until(lambda: not namespace.pods(), 20)
    namespace.open_gate()
    jobs("resume", name)
    running.finish(0)


def test_runtimes_of_both_kinds_are_listed_with_their_faults(namespace, jobs):
    assert namespace.cluster.trainer
    namespace.add_runtime("odd", lambda _, job, __: job["template"].pop("metadata"))
    rows = {row["name"]: row for row in jobs("runtimes", "--json")}
    assert (rows["odd"]["kind"], len(rows["odd"]["faults"])) == ("TrainingRuntime", 1)
    stock = rows["torch-distributed"]
    assert (stock["kind"], stock["faults"]) == ("ClusterTrainingRuntime", [])


def test_render_prints_what_the_server_accepts_and_creates_nothing(namespace, jobs, tmp_path):
    namespace.apply(namespace.manifests("runtime"))
    site = write(tmp_path, "site.toml", 'storage = "pvc://models"\nruntime = "kfp-trainjob"')
    job = yaml.safe_load(jobs("render", "classifier", "--site", site, "-p", "num_nodes=3"))

    assert job["spec"]["trainer"]["numNodes"] == 3
    assert job["spec"]["runtimeRef"]["kind"] == "TrainingRuntime"
    path = f"{namespace.trainer}/trainjobs"
    namespace.api.call("POST", path, job, fieldValidation="Strict", dryRun="All")
    assert namespace.jobs_ever() == []
