"""`jobs render --trainer` needs no cluster. What a schema cannot hold is refused by name."""

import json

import pytest

from helpers import pipeline_file
from kfp_trainjob.client.cli.main import main
from messages import assert_error

GRACE = {"pod": {"spec": {"terminationGracePeriodSeconds": 60}}}


@pytest.fixture
def render(tmp_path, capsys):
    def render(release, arguments, status=0):
        body = f"@dsl.pipeline\ndef p():\n    train(command=['true'], **{arguments!r})"
        options = ["--storage", "pvc://models", "--trainer", release, "--json"]
        assert main(["jobs", "render", str(pipeline_file(tmp_path, body)), *options]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out)[0]

    return render


@pytest.mark.parametrize(
    ("lacks", "has", "arguments", "named"),
    [
        ("v2.0", "v2.1", {"pull_secrets": ["a"]}, ["imagePullSecrets", "pull_secrets"]),
        ("v2.0", "v2.1", {"affinity": {"podAffinity": {}}}, ["affinity"]),
        ("v2.0", "v2.1", {"mounts": {"/a": "pvc://models"}}, ["mounts", "storage"]),
        ("v2.0", "v2.1", {"patch": {"pod": {"metadata": {"labels": {"a": "b"}}}}}, ["labels"]),
        ("v2.2", "v2.3", {"patch": GRACE}, ["terminationGracePeriodSeconds"]),
        ("v2.2", "v2.3", {"grace_period": "9m"}, ["terminationGracePeriodSeconds", "grace_period"]),
    ],
)
def test_a_setting_that_an_older_schema_lacks(lacks, has, arguments, named, render):
    assert_error(render(lacks, arguments, status=2), lacks, *named)
    assert render(has, arguments) != render(has, {})


def test_a_patch_cannot_hide_the_job_from_its_step(render):
    job = render("2.3", {"patch": {"metadata": {"labels": None}, "spec": {"suspend": True}}})
    assert job["spec"]["suspend"] is True
    assert job["metadata"]["labels"] == {"kfp-trainjob/key": job["metadata"]["name"][:-2]}


def test_the_istio_sidecar_can_be_asked_for(render):
    job = render("v2.1", {"labels": {"sidecar.istio.io/inject": "true"}})
    for entries in job["spec"]["podTemplateOverrides"][0]["metadata"].values():
        assert entries["sidecar.istio.io/inject"] == "true"


def test_priority_without_a_queue_and_an_unknown_release_are_refused(render):
    assert_error(render("v2.3", {"priority": "high"}, status=2), "priority", "queue")
    assert_error(render("v1.9", {}, status=2), "v1.9", "v2.0", "v2.1", "v2.2", "v2.3")


def test_a_patch_that_trainer_would_refuse_is_refused_here(render):
    node = {"name": "node", "env": [{"name": "A", "value": "1"}]}
    log = render("v2.3", {"patch": {"pod": {"spec": {"containers": [node]}}}}, 2)
    assert_error(log, "patch", "secret_env", "spec.trainer.env")
