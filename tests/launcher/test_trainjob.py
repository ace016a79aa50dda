"""What the real Trainer and Kueue need of a TrainJob, which their stand-ins do not show."""

import json

import pytest

from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.job import JobSpec
from kfp_trainjob.launcher import fit, jobs, kueue, runtimes
from kfp_trainjob.launcher.kinds import overrides, schema
from kfp_trainjob.launcher.kinds.kind import Facts
from kfp_trainjob.launcher.kinds.trainjob import TrainJob
from kfp_trainjob.launcher.request import Placement, Request
from messages import assert_names, refused

GPUS = {"nvidia.com/gpu": "8"}


def runtime(container=None, policy=None, **pod):
    policy = policy or {"torch": {}}
    template = {"spec": {"containers": [{"name": "node", **(container or {})}], **pod}}
    found = [{"name": "node", "template": {"spec": {"template": template}}}]
    found += [{"name": "launcher", "template": {}}] * ("mpi" in policy)
    found[-1]["template"]["metadata"] = {"labels": {runtimes.ANCESTOR: "trainer"}}
    return {"spec": {"mlPolicy": policy, "template": {"spec": {"replicatedJobs": found}}}}


def request(framework="torch", placement=None, **fields):
    spec = JobSpec("pvc://models/checkpoints/a", command=["true"], framework=framework)
    return Request("a", spec, placement=Placement(**placement or {}), **fields)


def built(asked, **facts):
    spec = jobs.build(TrainJob(), asked, Facts(**facts), "a-0")[0]["spec"]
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
        list(fit.of_settings(queued, Facts(schema.RELEASES["v2.0"], has_kueue=True)))
    (warning,) = fit.of_settings(queued, Facts(has_kueue=True))
    assert_names(warning, "Kueue", "grace_period", overrides.GRACE)
    same = {"runtime": runtime(terminationGracePeriodSeconds=300), "has_kueue": True}
    assert not list(fit.of_settings(queued, Facts(**same)))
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
        return list(fit.of_runtime(asked, Facts(runtime=found), is_restricted=False))

    own = runtime({"resources": {"limits": GPUS}})
    assert_names(findings(request(), own)[0], "8 GPUs", "procs_per_node")
    with refused(UsageError, "GPUs", "launcher", "workers"):
        findings(request("mpi", resources=GPUS), runtime(policy={"mpi": {}}))
    assert findings(
        request("mpi", resources=GPUS), runtime(None, {"mpi": {"runLauncherAsNode": True}})
    )
