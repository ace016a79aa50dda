"""An API server that the site names. The other tests use a kubeconfig or a pod's own account."""

import os

import pytest

from helpers import write
from kfp_trainjob.cli.main import main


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
    assert "There are no jobs" in jobs_list(api, 0)


def test_an_unknown_certificate_is_refused_unless_the_site_says_so(namespace, jobs_list):
    os.environ["KFP_TRAINJOB_API_TOKEN"] = namespace.token()
    assert "Its certificate is not trusted" in jobs_list("", 1)
    assert "There are no jobs" in jobs_list("insecure_skip_tls_verify = true", 0)


@pytest.mark.parametrize(
    ("token", "status", "verdict"),
    [("not-in-any-log", 1, "answered 401"), ("not-in-any-log\nx", 2, "does not hold a token")],
)
def test_a_bad_token_is_never_quoted(token, status, verdict, jobs_list):
    os.environ["KFP_TRAINJOB_API_TOKEN"] = token
    log = jobs_list("insecure_skip_tls_verify = true", status)
    assert verdict in log
    assert "not-in-any-log" not in log


def test_a_step_runs_its_job_there(namespace, step):
    assert namespace.cluster.plane
    api = {"url": namespace.api.url, "ca_file": str(namespace.api.certificate)}
    train = step("echo done", site={"namespace": namespace.name, "api": api})
    train.env = {"KFP_TRAINJOB_API_TOKEN": namespace.token()}
    assert "[node 0] done" in train.start().finish(0)
