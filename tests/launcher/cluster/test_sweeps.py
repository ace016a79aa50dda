"""A trial's own failure is its result. The cluster's is the sweep's."""

import json
import os

import pytest
from kfp import dsl

from kfp_trainjob.components._steps import CONTRACT, run_step
from kfp_trainjob.components.config.arguments.sweep import Trial
from messages import assert_error
from testbed.servers import until
from testbed.step import shell


@pytest.fixture
def trial(namespace, tmp_path):
    """Runs a trial's step in this process."""
    namespace.add_claim()
    os.environ["KUBECONFIG"] = str(namespace.kubeconfig)

    def trial(script="true", **more):
        arguments = {"command": ["unused"], "patch": shell(script), **more}
        arguments["trial"] = Trial(7, {}).encode()
        inputs = {"arguments": json.dumps(arguments), "code": "", "run_id": "a"}
        inputs |= {
            name: dsl.Artifact(uri=str(tmp_path / name)) for name in ("checkpoint", "report")
        }
        inputs["site"] = json.dumps({"storage": "pvc://models"})
        return Trial.decode(run_step("train", inputs, contract=CONTRACT)[0])

    return trial


@pytest.mark.parametrize("cause", ["trainjobs.trainer.kubeflow.org", "ResourceQuota", "typo:1"])
def test_the_clusters_failure_fails_the_trials_step(cause, trial, namespace, capsys):
    if cause == "ResourceQuota":
        quotas = f"{namespace.core}/resourcequotas"
        namespace.api.create(quotas, {"metadata": {"name": "a"}, "spec": {"hard": {"pods": "0"}}})
        until(lambda: namespace.api.get(f"{quotas}/a")["status"])
    elif cause != "typo:1":
        namespace.revoke("trainjobs", "create")
    with pytest.raises(SystemExit) as ended:
        trial(image="typo:1", startup_timeout=4)
    assert ended.value.code
    assert_error(capsys.readouterr().err, cause, 7)


def test_a_trial_that_takes_too_long_has_only_lost(trial):
    outcome = trial('trap "exit 143" TERM; sleep 60 & wait', timeout=1)
    assert (outcome.number, outcome.uri, "timeout" in outcome.error) == (7, "", True)
