"""An API server that the site names. The other tests use a kubeconfig or a pod's own account."""

import os

import pytest

from helpers import write
from kfp_trainjob.client.cli.main import main
from messages import assert_error, assert_names


@pytest.fixture
def jobs_list(namespace, tmp_path, capsys):
    def jobs_list(api, status):
        text = f'namespace = "{namespace.name}"\n[api]\nurl = "{namespace.api.url}"\n{api}'
        assert main(["jobs", "list", "--site", str(write(tmp_path, "site.toml", text))]) == status
        return capsys.readouterr().err

    assert namespace.cluster.plane
    return jobs_list


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_token_file_and_a_ca(encoding, namespace, jobs_list, tmp_path):
    (tmp_path / "token").write_bytes(f"{namespace.token()}\r\n".encode(encoding))
    api = f'token_file = "{tmp_path}/token"\nca_file = "{namespace.api.certificate}"'
    assert_names(jobs_list(api, 0), namespace.name)


def test_an_unknown_certificate_is_refused_unless_the_site_says_so(namespace, jobs_list):
    os.environ["KFP_TRAINJOB_API_TOKEN"] = namespace.token()
    assert_error(jobs_list("", 1), "api.ca_file")
    assert_names(jobs_list("insecure_skip_tls_verify = true", 0), namespace.name)


@pytest.mark.parametrize(
    ("token", "status", "facts"), [("not-in-any-log", 1, [401]), ("not-in-any-log\nx", 2, [])]
)
def test_a_bad_token_is_never_quoted(token, status, facts, jobs_list):
    os.environ["KFP_TRAINJOB_API_TOKEN"] = token
    log = jobs_list("insecure_skip_tls_verify = true", status)
    assert_error(log, "KFP_TRAINJOB_API_TOKEN", *facts)
    assert "not-in-any-log" not in log


def test_a_step_runs_its_job_there(namespace, step):
    assert namespace.cluster.plane
    api = {"url": namespace.api.url, "ca_file": str(namespace.api.certificate)}
    train = step("echo done", site={"namespace": namespace.name, "api": api})
    train.env = {"KFP_TRAINJOB_API_TOKEN": namespace.token()}
    assert "[node 0] done" in train.start().finish(0)
