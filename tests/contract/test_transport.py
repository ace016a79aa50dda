"""A credential goes without TLS only to this computer, or within a cluster."""

import os
import socket

import pytest

from helpers import write
from kfp_trainjob.client.server import auth as login
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.secrets import transport
from kfp_trainjob.launcher.kube import auth
from kfp_trainjob.launcher.request import ApiServer
from kfp_trainjob.trainer.tracking import mlflow
from messages import refused

OPTIONS = login.Login()
FAR = ["kfp.example.com", "192.0.2.1", "localhost.example.com", "a.b.svc.example.com", "kfp"]


@pytest.mark.parametrize("host", FAR)
@pytest.mark.parametrize("variable", ["KFP_TRAINJOB_HOST_TOKEN", "KFP_TRAINJOB_HOST_COOKIE"])
def test_a_login_to_another_host_needs_tls(host, variable):
    assert login.settings(f"http://{host}", OPTIONS) == {}
    os.environ[variable] = "a=MADEUP"
    assert login.settings(f"https://{host}", OPTIONS)
    with refused(UsageError, host, "https://") as caught:
        login.settings(f"http://{host}:8080", OPTIONS)
    assert "MADEUP" not in str(caught.value)


@pytest.mark.parametrize(
    "host", ["LocalHost", "127.0.0.2", "[::1]", "a.b.svc", "a.b.svc.cluster.local.", "a.kubeflow"]
)
def test_this_computer_and_a_service_need_none(host):
    os.environ["KFP_TRAINJOB_HOST_TOKEN"] = "MADEUP"
    assert login.settings(f"http://{host}:8080", OPTIONS) == {"existing_token": "MADEUP"}


def test_a_pod_asks_its_dns_whether_a_short_name_is_a_service(monkeypatch, tmp_path):
    known = dict.fromkeys(["a", "a.b", "a.b.svc", "a.b.svc.corp.example"], "192.0.2.1")
    known |= {"example.com": "192.0.2.2", "a.b.svc.example.com": "192.0.2.3"}

    def look_up(name):
        if name not in known:
            raise socket.gaierror
        return known[name]

    monkeypatch.setattr(socket, "gethostbyname", look_up)
    monkeypatch.setattr(transport, "_NAMESPACE", write(tmp_path, "namespace", "b"))
    os.environ["KUBERNETES_SERVICE_HOST"] = "127.0.0.1"
    for name in ("a", "a.b", "a.b.svc.corp.example"):
        transport.check(f"http://{name}", "A token")
    for name in ("example.com", "a.b.svc.example.com", "192.0.2.1"):
        with refused(UsageError, name):
            transport.check(f"http://{name}", "A token")


@pytest.mark.parametrize("way", ["MLFLOW_TRACKING_TOKEN", "MLFLOW_TRACKING_PASSWORD", "NETRC"])
def test_an_mlflow_login_needs_tls(way, tmp_path):
    os.environ["HOME"] = str(tmp_path)
    mlflow._keep_login_private("http://mlflow.example.com")
    os.environ[way] = str(write(tmp_path, "netrc", "machine mlflow.example.com login a password b"))
    with refused(UsageError, "MLflow", "mlflow.example.com"):
        mlflow._keep_login_private("http://mlflow.example.com")


def test_a_kubeconfigs_token_needs_tls(tmp_path):
    text = """
        current-context: c
        contexts: [{name: c, context: {cluster: c, user: u}}]
        clusters: [{name: c, cluster: {server: "http://api.example.com"}}]
        users: [{name: u, user: {token: MADEUP}}]
    """
    os.environ["KUBECONFIG"] = str(write(tmp_path, "config", text))
    with refused(UsageError, "api.example.com", "https://"):
        auth.connect(ApiServer())
