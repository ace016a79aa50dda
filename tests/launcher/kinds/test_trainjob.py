"""What the real Trainer and Kueue need of a TrainJob."""

import json
import re
from dataclasses import replace
from types import SimpleNamespace

import pytest

from helpers import ROOT
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.job_spec import JobSpec
from kfp_trainjob.launcher import kinds
from kfp_trainjob.launcher.kinds.base import ClusterFacts
from kfp_trainjob.launcher.kinds.trainjob import overrides, runtimes, schemas
from kfp_trainjob.launcher.kinds.trainjob.adapter import TrainJob
from kfp_trainjob.launcher.kube.errors import ApiError
from kfp_trainjob.launcher.limits import Clock, Limits
from kfp_trainjob.launcher.manifests import render
from kfp_trainjob.launcher.monitor import kueue
from kfp_trainjob.launcher.preflight.checks import ClusterChecks
from kfp_trainjob.launcher.request import Placement, Request
from kfp_trainjob.launcher.state import LimitUsage, Phase
from messages import assert_names, refused
from testbed import trainer_plugins
from testbed.controlplane import upstream
from testbed.images import PACKAGES

GPUS = {"nvidia.com/gpu": "8"}


def runtime(container=None, policy=None, **pod):
    policy = policy or {"torch": {}}
    template = {"spec": {"containers": [{"name": "node", **(container or {})}], **pod}}
    found = [{"name": "node", "template": {"spec": {"template": template}}}]
    if "mpi" in policy:
        found.append({"name": "launcher", "template": {"spec": {"template": template}}})
    found[-1]["template"]["metadata"] = {"labels": {runtimes.ANCESTOR: "trainer"}}
    return {"spec": {"mlPolicy": policy, "template": {"spec": {"replicatedJobs": found}}}}


def request(framework="torch", placement=None, **fields):
    spec = JobSpec("pvc://models/checkpoints/a", command=["true"], framework=framework)
    return Request("a", spec, placement=Placement(**placement or {}), **fields)


def built(asked, schema=schemas.NEWEST, **facts):
    spec = render.build(TrainJob(schema), asked, ClusterFacts(**facts), "a-0")[0]["spec"]
    return spec, overrides.read(spec)[0][0]["node"]["spec"]


def test_a_job_that_kueue_may_rewrite_holds_nothing_that_it_would_drop():
    assert built(request())[1][overrides.GRACE] == 120
    patch = {"pod": {"spec": {"volumes": [{"name": "v", "nfs": {"readOnly": False}}]}}}
    asked = request(env={"EMPTY": ""}, placement={"patch": patch, "labels": {"value": ""}})
    spec, pod = built(asked, has_kueue=True)
    assert overrides.GRACE not in pod
    assert {"name": "EMPTY"} in spec["trainer"]["env"]
    assert "readOnly" not in json.dumps(spec)
    assert overrides.read(spec)[1]["labels"]["value"] == ""


def test_what_kueue_cannot_admit_is_said_beforehand():
    queued = request(placement={"queue": "a"}, grace_period=300)
    with refused(UsageError, "v2.0", "Kueue", "queue"):
        list(
            TrainJob(schemas.RELEASES["v2.0"]).check_settings(queued, ClusterFacts(has_kueue=True))
        )
    (warning,) = TrainJob().check_settings(queued, ClusterFacts(has_kueue=True))
    assert_names(warning, "Kueue", "grace_period", overrides.GRACE)
    same = {"runtime": runtime(terminationGracePeriodSeconds=300), "has_kueue": True}
    assert not list(TrainJob().check_settings(queued, ClusterFacts(**same)))
    assert overrides.GRACE not in built(queued, **same)[1]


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
    pod = {"spec": {overrides.GRACE: 300}}
    patched = request(placement={"queue": "a", "patch": {"pod": pod}})
    spec = overrides.write(schemas.NEWEST, [{"node": pod}], {}, "") | {"runtimeRef": {"name": "a"}}
    labels = {"labels": {"kueue.x-k8s.io/queue-name": "a"}}
    own = request(documents=[{"kind": "TrainJob", "metadata": labels, "spec": spec}])
    for asked in (patched, own):
        assert overrides.GRACE not in json.dumps(built(asked, has_kueue=True)[0])
        assert_names(
            next(TrainJob().check_settings(asked, ClusterFacts(has_kueue=True))),
            overrides.GRACE,
        )
        assert built(asked, has_kueue=False)[1][overrides.GRACE] == 300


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
        return list(TrainJob().check_runtime(asked, ClusterFacts(runtime=found)))

    own = runtime({"resources": {"limits": GPUS}})
    assert built(request(), runtime=own)[0]["trainer"]["numProcPerNode"] == 8
    assert built(request(procs_per_node=1), runtime=own)[0]["trainer"]["numProcPerNode"] == 1
    with refused(UsageError, "GPUs", "launcher", "workers"):
        findings(request("mpi", resources=GPUS), runtime(policy={"mpi": {}}))
    as_node = runtime(None, {"mpi": {"runLauncherAsNode": True}})
    assert findings(request("mpi", resources=GPUS, num_nodes=2), as_node)


def test_one_mpi_node_is_refused_where_its_idle_worker_would_hold_gpus():
    facts = ClusterFacts(runtime=runtime(None, {"mpi": {"runLauncherAsNode": True}}))
    assert list(TrainJob().check_runtime(request("mpi"), facts))
    with refused(UsageError, "8 GPUs", "worker", "MPIJob"):
        list(TrainJob().check_runtime(request("mpi", resources=GPUS), facts))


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


def assumed(name, **spec):
    """A request as `train(runtime=name)` makes it, with the site's default image for torch."""
    asked = request(TrainJob().framework_for(name).name, {"runtime": name})
    spec = replace(asked.spec, image="the-sites-torch", **spec)
    return replace(asked, spec=spec, has_assumed_framework=True, has_default_image=True)


@pytest.mark.parametrize(
    ("name", "source", "mode", "image"),
    [
        ("team", "jax", "jax", None),
        ("team", "deepspeed", "mpirun", None),
        ("no-jax-here", "torch", "torchrun", "the-sites-torch"),
    ],
)
def test_the_runtimes_object_decides_the_framework(name, source, mode, image):
    found = upstream(f"runtimes/trainer-v2.3.0/{source}_distributed.yaml")
    assert list(TrainJob().check_runtime(assumed(name), ClusterFacts(runtime=found)))
    trainer = built(assumed(name), runtime=found)[0]["trainer"]
    assert (trainer["args"][0], trainer.get("image")) == (mode, image)


def test_what_the_runtimes_framework_cannot_run_is_refused():
    jax = runtime(policy={"jax": {}})
    with refused(UsageError, "recipe", "jax"):
        built(assumed("team", recipe="fashion-mnist"), runtime=jax)
    with refused(UsageError, "mlPolicy.torch", 'framework="jax"'):
        list(TrainJob().check_runtime(request("torch"), ClusterFacts(runtime=jax)))


def test_without_the_object_only_a_whole_name_decides():
    modes = {"mpi-distributed": "mpirun", "jax-distributed": "jax", "compiler": "torchrun"}
    assert {name: built(assumed(name))[0]["trainer"]["args"][0] for name in modes} == modes
    with refused(UsageError, "team-jax", "framework="):
        built(assumed("team-jax"))


def test_only_an_adapter_tests_for_a_kind():
    name = "|".join(kind.name for kind in kinds.ALL)
    test = re.compile(rf'(?:[=!]=| in) [(\[{{]?"(?:{name})"|isinstance\(.*\b(?:{name})\)')
    paths = [path for folder in PACKAGES for path in (ROOT / folder).rglob("*.py")]
    assert len(paths) > 100
    assert [p for p in paths if "kinds" not in p.parts and test.search(p.read_text())] == []


def test_the_sites_group_is_set_where_trainer_allows_it_and_the_runtime_has_none():
    def context(framework="torch", **facts):
        return built(request(framework, {"group": 7}), **facts)[1].get("securityContext", {})

    assert context(schema=schemas.RELEASES["v2.2"], runtime=runtime())["fsGroup"] == 7
    assert context("mpi") == {"supplementalGroups": [7]}
    assert not context(schema=schemas.RELEASES["v2.1"])
    assert not context(runtime=runtime(securityContext={"fsGroup": 8}))
    assert not context(assigns_fs_group=True)


@pytest.mark.parametrize("kind", ["TrainJob", "PyTorchJob"])
@pytest.mark.parametrize(("status", "has_fs_group"), [(200, False), (404, True), (403, True)])
def test_preflight_leaves_fs_group_to_openshift(kind, status, has_fs_group, monkeypatch):
    def call(method, path):
        if path == "/apis/security.openshift.io" and status != 200:
            raise ApiError(status, "There is no such API group for this account.")
        return {"resources": [{"name": "pytorchjobs"}]}

    monkeypatch.setattr(schemas, "read", lambda _: schemas.NEWEST)
    cluster = ClusterChecks(SimpleNamespace(namespace="team", call=call), kind)
    cluster.find_kind()
    job = cluster.objects(request(placement={"group": 7}, kind=kind), "a-0")
    assert ('"fsGroup": 7' in json.dumps(job)) is has_fs_group
