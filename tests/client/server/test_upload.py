"""`upload` and `run --host`, through the real kfp client."""

import json
import os
import time

import pytest

from helpers import cli, write
from messages import NAME_TAKEN, RUN_TERMINATED, WAITING, assert_error, assert_names, suggests
from testbed import kfp_api as faults
from testbed import web
from testbed.controlplane import self_signed
from testbed.servers import free_ports


def upload(call, api, *options, name="pipe.py", **expected):
    return call("upload", name, "--host", api.url, "--json", *options, **expected)


@pytest.mark.parametrize("release", ["2.14.0", "2.5.0"])
def test_the_same_content_twice_changes_nothing_and_a_change_adds_a_version(
    release, api, call, edit
):
    api.release = release
    first, second = (json.loads(upload(call, api).out) for _ in range(2))
    call("compile", "pipe.py", "-o", "out.yaml")
    compiled = json.loads(upload(call, api, name="out.yaml").out)
    assert first == {**second, "created": True} == {**compiled, "created": True}
    assert (second["created"], len(api.pipelines), len(api.versions)) == (False, 1, 1)
    assert (
        first["url"]
        == f"{api.url}/#/pipelines/details/{first['pipeline_id']}/version/{first['version_id']}"
    )

    edit("22")
    third = json.loads(upload(call, api).out)
    assert third["pipeline_id"] == first["pipeline_id"]
    assert [each["display_name"] for each in api.versions.values()] == [
        first["version"],
        third["version"],
    ]


def test_an_upload_that_loses_a_race_takes_the_winners(api, call):
    api.faults["UploadPipelineVersion"] = [lambda: cli(*command, cwd=".") and None]
    api.faults["CreatePipeline"] = [
        lambda: api.CreatePipeline({"name": "nightly", "display_name": "nightly"}) and None
    ]
    command = ["upload", "pipe.py", "--host", api.url]
    assert json.loads(upload(call, api).out)["created"] is False
    assert (len(api.pipelines), len(api.versions)) == (1, 1)


def test_multi_user_needs_a_namespace_and_never_shares_by_accident(kfp_api, edit, call, tmp_path):
    api = kfp_api(multi_user=True)
    assert_error(upload(call, api, status=2).err, "namespace", "-n")
    assert_error(upload(call, api, "-n", "team-b", status=1).err, 403, "-n")
    assert api.pipelines == {}
    assert "/?ns=team-a#/" in json.loads(upload(call, api, "-n", "team-a").out)["url"]
    call("run", "pipe.py", "--host", api.url, "-n", "team-a")
    assert [e["namespace"] for e in [*api.pipelines.values(), *api.experiments.values()]] == [
        "team-a"
    ] * 2


@pytest.mark.parametrize("way", ["variable", "file", "cookie", "account"])
def test_each_way_to_log_in(way, kfp_api, edit, call, tmp_path):
    api = kfp_api(token="s3cret", cookie="authservice_session=s3cret")
    assert_error(upload(call, api, status=1).err, 401, "--token-file", "KFP_TRAINJOB_HOST_COOKIE")
    (tmp_path / "token").write_text("Bearer s3cret\r\n", encoding="utf-16")
    os.environ.update(
        {
            "variable": {"KFP_TRAINJOB_HOST_TOKEN": "s3cret\n"},
            "cookie": {"KFP_TRAINJOB_HOST_COOKIE": "Cookie: authservice_session=s3cret"},
            "account": {"KF_PIPELINES_SA_TOKEN_PATH": str(tmp_path / "token")},
        }.get(way, {})
    )
    printed = upload(call, api, *["--token-file", "token"] * (way == "file"))
    assert len(api.versions) == 1
    assert "s3cret" not in printed.out + printed.err + str(api.files)


def test_a_private_ca(kfp_api, edit, call, tmp_path):
    certificate, key = self_signed(tmp_path)
    api = kfp_api(context=web.tls(certificate, key))
    assert_error(upload(call, api, status=2).err, api.url, "--ca-file")
    assert_error(upload(call, api, "--ca-file", "pipe.py", status=2).err, "pipe.py", "PEM")
    upload(call, api, "--ca-file", certificate)
    assert len(api.versions) == 1


@pytest.mark.parametrize(
    ("operation", "fault", "status", "facts"),
    [
        ("GetHealthz", faults.LOGIN_PAGE, 2, ["--token-file", "/pipeline"]),
        ("GetHealthz", faults.REDIRECT, 2, ["/dex/auth", "--token-file"]),
        ("ListPipelines", faults.LOGIN_PAGE, 2, ["--token-file", "/pipeline"]),
        ("GetHealthz", 404, 1, [404, "/pipeline"]),
        ("CreatePipeline", 409, 1, [409, NAME_TAKEN]),
        ("UploadPipelineVersion", 400, 1, [400, "-n"]),
        ("UploadPipelineVersion", web.HANG_UP, 1, ["port-forward"]),
        ("ListPipelines", 503, 1, [503]),
    ],
)
def test_trouble_is_named(operation, fault, status, facts, api, call):
    api.faults[operation] = [fault]
    log = upload(call, api, status=status).err
    assert_error(log, api.url, *facts)
    assert "private" not in log
    assert api.versions == {}


def test_a_server_that_is_down_is_said_at_once(edit, call):
    began, url = time.monotonic(), f"http://127.0.0.1:{free_ports(1)[0]}"
    assert "Connection refused" in call("upload", "pipe.py", "--host", url, status=1).err
    assert time.monotonic() - began < 20  # The stock client takes 25 s to give up.


@pytest.mark.parametrize(
    ("options", "facts"),
    [
        ([], ["--host", "KF_PIPELINES_ENDPOINT"]),
        (["--host", "127.0.0.1:1"], ["127.0.0.1:1", "http://localhost:8080"]),
        (["--host", "http://me:s3cret@127.0.0.1:1"], ["credentials", "--token-file"]),
        (["--host", "http://127.0.0.1:1", "--token-file", "none"], ["none", "No such file"]),
        (["--host", "http://127.0.0.1:1", "--pipeline-name", "A b"], ["A b", "--pipeline-name"]),
    ],
)
def test_bad_options(options, facts, edit, call):
    log = call("upload", "pipe.py", *options, status=2).err
    assert_error(log, *facts)
    assert "s3cret" not in log


def test_a_run_is_followed_through_an_outage_to_its_failure(api, call):
    def fail(run):
        steps = [(name, "FAILED") for name in ("p-x7k2p", "train-driver", "train(0)", "train")]
        steps.append(("train", "SUCCEEDED"))  # Another item of a loop.
        tasks = [{"display_name": name, "state": state} for name, state in steps]
        run.update(run_details={"task_details": tasks}, state="FAILED")

    api.on_run, api.faults["GetRun"] = fail, [503, web.HANG_UP, web.HANG_UP]
    printed = call("run", "pipe.py", "--host", f"{api.url}/#/runs", "-p", "nodes=2", status=1)

    (run,) = api.runs.values()
    assert run["runtime_config"]["parameters"] == {"nodes": 2}
    assert printed.out == f"{api.url}/#/runs/details/{run['run_id']}\n"
    assert_names(printed.err, WAITING)
    assert_error(printed.err, "train", run["run_id"])
    assert printed.err.splitlines()[-1].count("train") == 1
    assert "p-x7k2p" not in printed.err


def test_a_terminated_run_is_not_called_a_failure(api, call):
    api.on_run = lambda run: run.update(state="FAILED", state_history=[{"state": "CANCELING"}])
    assert_error(call("run", "pipe.py", "--host", api.url, status=1).err, RUN_TERMINATED)


def test_a_run_that_succeeds(api, call):
    printed = call("run", "pipe.py", "--host", api.url, "--json", "--experiment", "Tries")
    assert json.loads(printed.out)["state"] == "SUCCEEDED"
    assert [each["display_name"] for each in api.experiments.values()] == ["Tries"]


@pytest.mark.parametrize(
    "command", [["run"], ["run", "--host"], ["schedule", "--every=6h", "--host"]]
)
@pytest.mark.parametrize(
    ("parameter", "facts"),
    [
        ("nodes=0", ["num_nodes", 0]),
        ("node=2", [suggests("nodes")]),
        ("out=s3://bucket/[[ScheduledTime.2006-01-02]]", ["[[ScheduledTime.2006-01-02]]"]),
        ("note=runs/{{$.pipeline_job_uuid}}", ["{{$.pipeline_job_uuid}}"]),
    ],
)
def test_parameters_are_checked_before_anything_is_sent(command, parameter, facts, api, call):
    words = [command[0], "pipe.py", *command[1:], *[api.url] * (len(command) > 1)]
    assert_error(call(*words, "-p", parameter, status=2).err, *facts)
    assert api.calls == []


def test_a_macro_in_the_storage_is_refused(edit, call, tmp_path):
    write(tmp_path, "site.toml", 'storage = "s3://bucket/{{workflow.uid}}"')
    fix = "dsl.PIPELINE_JOB_ID_PLACEHOLDER"
    assert_error(call("run", "pipe.py", "--storage", "[[Index]]", status=2).err, "[[Index]]", fix)
    log = call("upload", "pipe.py", "--site", "site.toml", status=2).err
    assert_error(log, "{{workflow.uid}}", fix)
