"""What the real Trainer and Kueue need of a TrainJob."""

import json

import pytest

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.job_spec import JobSpec
from kfp_trainjob.launcher.cluster import render
from kfp_trainjob.launcher.kinds import trainjob_overrides, trainjob_runtimes, trainjob_schema
from kfp_trainjob.launcher.kinds.base import ClusterFacts
from kfp_trainjob.launcher.kinds.trainjob import TrainJob
from kfp_trainjob.launcher.limits import Clock, Limits
from kfp_trainjob.launcher.monitor import kueue
from kfp_trainjob.launcher.preflight import runtime_compatibility
from kfp_trainjob.launcher.request import Placement, Request
from kfp_trainjob.launcher.state import LimitUsage, Phase
from messages import assert_names, refused
from testbed import trainer_plugins
from testbed.controlplane import upstream

GPUS = {"nvidia.com/gpu": "8"}


def runtime(container=None, policy=None, **pod):
    policy = policy or {"torch": {}}
    template = {"spec": {"containers": [{"name": "node", **(container or {})}], **pod}}
    found = [{"name": "node", "template": {"spec": {"template": template}}}]
    found += [{"name": "launcher", "template": {}}] * ("mpi" in policy)
    found[-1]["template"]["metadata"] = {"labels": {trainjob_runtimes.ANCESTOR: "trainer"}}
    return {"spec": {"mlPolicy": policy, "template": {"spec": {"replicatedJobs": found}}}}


def request(framework="torch", placement=None, **fields):
    spec = JobSpec("pvc://models/checkpoints/a", command=["true"], framework=framework)
    return Request("a", spec, placement=Placement(**placement or {}), **fields)


def built(asked, **facts):
    spec = render.build(TrainJob(), asked, ClusterFacts(**facts), "a-0")[0]["spec"]
    return spec, trainjob_overrides.read(spec)[0][0]["node"]["spec"]


def test_a_job_that_kueue_may_rewrite_holds_nothing_that_it_would_drop():
    assert built(request())[1][trainjob_overrides.GRACE] == 120
    patch = {"pod": {"spec": {"volumes": [{"name": "v", "nfs": {"readOnly": False}}]}}}
    asked = request(env={"EMPTY": ""}, placement={"patch": patch, "labels": {"value": ""}})
    spec, pod = built(asked, has_kueue=True)
    assert trainjob_overrides.GRACE not in pod
    assert {"name": "EMPTY"} in spec["trainer"]["env"]
    assert "readOnly" not in json.dumps(spec)
    assert trainjob_overrides.read(spec)[1]["labels"]["value"] == ""


def test_what_kueue_cannot_admit_is_said_beforehand():
    queued = request(placement={"queue": "a"}, grace_period=300)
    with refused(UsageError, "v2.0", "Kueue", "queue"):
        list(
            runtime_compatibility.of_settings(
                queued, ClusterFacts(trainjob_schema.RELEASES["v2.0"], has_kueue=True)
            )
        )
    (warning,) = runtime_compatibility.of_settings(queued, ClusterFacts(has_kueue=True))
    assert_names(warning, "Kueue", "grace_period", trainjob_overrides.GRACE)
    same = {"runtime": runtime(terminationGracePeriodSeconds=300), "has_kueue": True}
    assert not list(runtime_compatibility.of_settings(queued, ClusterFacts(**same)))
    assert trainjob_overrides.GRACE not in built(queued, **same)[1]


@pytest.mark.parametrize(
    ("held", "active", "expected"),
    [
        (["Admitted"], True, True),
        (["Admitted", "Evicted"], True, False),
        (["Admitted"], False, False),
    ],
)
def test_the_startup_limit_runs_from_admission(held, active, expected):
    conditions = [{"type": kind, "status": "True"} for kind in held]
    workload = {"spec": {"active": active}, "status": {"conditions": conditions}}
    assert kueue.is_admitted(workload) is expected


@pytest.mark.parametrize(
    ("why", "active", "phase", "counted"),
    [
        ("PodsReadyTimeout", True, Phase.QUEUED, 20),
        ("Preempted", True, Phase.QUEUED, 0),
        ("Deactivated", False, Phase.QUEUED, 0),
        ("DeactivatedDueToRequeuingLimitExceeded", False, Phase.FAILED, 20),
    ],
)
def test_only_an_eviction_for_not_starting_keeps_the_startup_time(why, active, phase, counted):
    evicted = {"type": "Evicted", "status": "True", "reason": why, "message": ""}
    workload = {"spec": {"active": active, "queueName": "a"}, "status": {"conditions": [evicted]}}
    state = kueue.state_of(workload, {"metadata": {"name": "a-0", "namespace": "team"}})
    spent = LimitUsage(starting=20)
    Clock(Limits(), spent, 0).advance(state, 100)
    assert (state.phase, spent.starting) == (phase, counted)


def test_a_queued_job_loses_a_grace_period_from_a_patch_or_a_manifest_too():
    pod = {"spec": {trainjob_overrides.GRACE: 300}}
    patched = request(placement={"queue": "a", "patch": {"pod": pod}})
    spec = trainjob_overrides.write(trainjob_schema.NEWEST, [{"node": pod}], {}, "") | {
        "runtimeRef": {"name": "a"}
    }
    labels = {"labels": {"kueue.x-k8s.io/queue-name": "a"}}
    own = request(documents=[{"kind": "TrainJob", "metadata": labels, "spec": spec}])
    for asked in (patched, own):
        assert trainjob_overrides.GRACE not in json.dumps(built(asked, has_kueue=True)[0])
        assert_names(
            next(runtime_compatibility.of_settings(asked, ClusterFacts(has_kueue=True))),
            trainjob_overrides.GRACE,
        )
        assert built(asked, has_kueue=False)[1][trainjob_overrides.GRACE] == 300


def test_the_runtimes_tolerations_stay():
    theirs, ours = {"key": "gpu"}, {"key": "spot"}
    asked = request(placement={"tolerations": [ours]})
    assert built(asked, runtime=runtime(tolerations=[theirs]))[1]["tolerations"] == [theirs, ours]


@pytest.mark.parametrize(
    ("resources", "found", "is_hidden"),
    [
        ({}, runtime(), True),
        (GPUS, runtime(), False),
        ({}, runtime({"resources": {"limits": GPUS}}), False),
        ({}, {}, False),
    ],
)
def test_a_pod_that_asks_for_no_gpu_sees_none(resources, found, is_hidden):
    variables = built(request(resources=resources), runtime=found)[0]["trainer"]["env"]
    assert ({"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"} in variables) is is_hidden


def test_gpus_that_would_sit_idle_are_named():
    def findings(asked, found):
        return list(
            runtime_compatibility.of_runtime(
                asked, ClusterFacts(runtime=found), is_restricted=False
            )
        )

    own = runtime({"resources": {"limits": GPUS}})
    assert built(request(), runtime=own)[0]["trainer"]["numProcPerNode"] == 8
    assert built(request(procs_per_node=1), runtime=own)[0]["trainer"]["numProcPerNode"] == 1
    with refused(UsageError, "GPUs", "launcher", "workers"):
        findings(request("mpi", resources=GPUS), runtime(policy={"mpi": {}}))
    as_node = runtime(None, {"mpi": {"runLauncherAsNode": True}})
    assert findings(request("mpi", resources=GPUS, num_nodes=2), as_node)


def test_one_mpi_node_is_refused_where_its_idle_worker_would_hold_gpus():
    facts = ClusterFacts(runtime=runtime(None, {"mpi": {"runLauncherAsNode": True}}))
    assert list(runtime_compatibility.of_runtime(request("mpi"), facts, is_restricted=False))
    with refused(UsageError, "8 GPUs", "worker", "MPIJob"):
        list(
            runtime_compatibility.of_runtime(
                request("mpi", resources=GPUS), facts, is_restricted=False
            )
        )


def test_every_pod_of_the_runtime_gets_the_settings():
    tune = upstream("runtimes/trainer-v2.3.0/torchtune/llama3_2/llama3_2_1B.yaml")
    settings = {"tolerations": [{"key": "spot"}], "service_account": "trainer"}
    asked = request(placement={**settings, "initializers": {"model": {"uri": "hf://a/b"}}})
    job = render.build(TrainJob(), asked, ClusterFacts(runtime=tune), "a-0")[0]
    job["metadata"]["uid"] = "1"
    trainer_plugins.validate(job, tune, "v2.3.0")
    made = trainer_plugins.jobset_of(job, tune)["spec"]["replicatedJobs"]
    assert len(made) == 3
    for pod in map(trainer_plugins.pod_of, made):
        assert pod["spec"].get("tolerations") == [{"key": "spot"}]
        assert pod["spec"]["serviceAccountName"] == "trainer"
        assert pod["metadata"]["labels"]["sidecar.istio.io/inject"] == "false"


def test_the_sites_group_is_set_where_trainer_allows_it_and_the_runtime_has_none():
    def context(framework="torch", **facts):
        return built(request(framework, {"group": 7}), **facts)[1].get("securityContext", {})

    assert context(schema=trainjob_schema.RELEASES["v2.2"], runtime=runtime())["fsGroup"] == 7
    assert context("mpi") == {"supplementalGroups": [7]}
    assert not context(schema=trainjob_schema.RELEASES["v2.1"])
    assert not context(runtime=runtime(securityContext={"fsGroup": 8}))
    assert not context(assigns_ids=True)
