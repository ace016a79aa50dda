"""What differs between KFP's releases, and between its API server and its UI."""

import json

import pytest

from helpers import pipeline_file, write
from kfp_trainjob.client.server import connection, uploads
from messages import WARNING, assert_error, assert_line, lines_with
from testbed.kfp_api import SLOW

COMMANDS = [["upload"], ["run"], ["schedule", "--every=6h"]]
SITE = 'requirement = "./a.whl"\nstorage = "pvc://models"\n'
FOLDER = f'{SITE}mounts = {{ "/data" = "pvc://sets/fashion" }}\n'


@pytest.fixture
def send(api, call, tmp_path):
    def send(command, pipeline, site, status=0):
        write(tmp_path, "site.toml", site)
        words = [*command, pipeline, "--site", "site.toml", "--host", api.url]
        return call(*words, status=status).err

    return send


@pytest.mark.parametrize("release", ["2.5.0", "2.14.3", "2.15.0"])
def test_an_s3_site_and_inherited_secrets_need_no_new_server(release, api, send):
    api.release = release
    site = SITE.replace("pvc:", "s3:") + 'secret_env = { HF_TOKEN = "hub" }\n[s3]\nsecret = "s3"'
    assert not lines_with(send(["run"], "classifier", site), WARNING)
    assert len(api.runs) == 1


@pytest.mark.parametrize("command", COMMANDS)
def test_a_sweep_is_refused_before_anything_is_sent_to_kfp_2_5(command, api, send):
    api.release, api.is_ui = "2.5.0", command == ["run"]
    assert_error(send(command, "sweep", SITE, status=2), "sweep", "2.14", api.url)
    assert api.calls == ["GetHealthz"]
    api.release = "2.14.0"
    assert not lines_with(send(command, "sweep", SITE), WARNING)


def test_a_mounted_folder_names_the_release_and_the_way_round(api, send):
    api.release = "2.4.1"
    said = send(["upload"], "classifier", FOLDER, 2)
    assert_error(said, "2.4.1", "2.5", "not supported")
    assert "kfp_version" not in said
    api.release = "2.5.0"
    assert_error(send(["upload"], "classifier", FOLDER, 2), "2.16", "kfp_version")
    api.release = "2.15.0"  # It does not say which it is, and refuses the run.
    assert_line(send(["upload"], "classifier", FOLDER), WARNING, "2.16", "kfp_version")
    assert_error(send(["run"], "classifier", FOLDER, 1), "subPath", "2.16", "kfp_version")
    assert not lines_with(send(["run"], "classifier", f'{FOLDER}kfp_version = "2.15"'), WARNING)
    api.release = "2.16.0"
    assert not lines_with(send(["run"], "classifier", FOLDER), WARNING)


def test_a_feature_of_the_users_own_steps_is_named_too(api, send, tmp_path):
    body = "kubernetes.use_secret_as_env(train(command=['true']), 's', {'k': 'V'}, optional=True)"
    pipeline_file(tmp_path, f"from kfp import kubernetes\n@dsl.pipeline\ndef p():\n    {body}")
    api.release = "2.5.0"
    assert_error(send(["upload"], "pipe.py", SITE, status=2), "optional", "Secret", "2.15")


def test_a_slow_health_reply_never_shares_a_pipeline(kfp_api, edit, call, monkeypatch):
    monkeypatch.setattr(connection, "_HEALTH_PAUSES", [0, 0])
    api = kfp_api(multi_user=True)
    api.is_ui, api.faults["GetHealthz"] = True, [SLOW] * 4
    words = ["upload", "pipe.py", "--host", api.url, "-n", "team-a"]
    assert_error(call(*words, status=1).err, api.url)
    call(*words)
    assert [each["namespace"] for each in api.pipelines.values()] == ["team-a"]


def test_a_schedule_never_stays_with_another_account_than_was_asked_for(api, call):
    api.release = "2.16.0"
    words = ["schedule", "pipe.py", "--every=6h", "--host", api.url, "--json"]
    own = [*words, "--service-account", "trainer"]
    assert_error(call(*own, status=2).err, "trainer", "pipeline-runner", "--latest")
    assert api.schedules == {}

    old = json.loads(call(*words).out)["id"]
    call(*own, status=2)
    assert [each["recurring_run_id"] for each in api.active()] == list(api.schedules) == [old]
    actions = [json.loads(call(*own, "--latest").out)["action"] for _ in range(2)]
    assert actions == ["replaced", "unchanged"]
    assert [each["service_account"] for each in api.active()] == ["trainer"]


def test_open_data_hubs_default_account_is_no_change(api, call):
    api.account = "pipeline-runner-dspa"
    words = ["schedule", "pipe.py", "--every=6h", "--host", api.url, "--json"]
    own = ["--service-account", "pipeline-runner-gpu"]
    actions = [json.loads(call(*words, *more).out)["action"] for more in ([], [], own, own, [])]
    assert actions == ["created", "unchanged", "replaced", "unchanged", "replaced"]


@pytest.mark.parametrize("command", [["upload"], ["schedule", "--every=6h", "--latest"]])
def test_going_back_to_older_code_makes_it_the_latest(command, api, call, edit, monkeypatch):
    monkeypatch.setattr(uploads, "_CLOCK_SECONDS", 0)
    for word in ("1", "22", "1", "1", "22", "1"):
        edit(word)
        call(*command, "pipe.py", "--host", api.url)
    first, second, *later = (api.files[key] for key in api.versions)
    assert first != second
    assert later == [first, second, first]
