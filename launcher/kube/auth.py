"""Finds the cluster and the credentials for it."""

import os
from pathlib import Path

import urllib3
from kubernetes import client, config

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.secrets import credential_files, transport
from kfp_trainjob.launcher.request import ApiServer

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


def connect(server: ApiServer) -> tuple[client.ApiClient, str]:
    """Return a client and its namespace: the site's, else the kubeconfig's, else this pod's."""
    settings = client.Configuration()
    settings.retries = False  # `Api.call` retries, for every kind of transient failure.
    namespace = _from_site(settings, server) if server.url else _from_context(settings)
    if settings.api_key:
        transport.check(settings.host, "The token of your Kubernetes context")
    if server.insecure_skip_tls_verify:
        settings.verify_ssl = False
    if not settings.verify_ssl:  # Asked for, here or in the kubeconfig.
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    return client.ApiClient(settings), namespace or "default"


def _from_site(settings: client.Configuration, server: ApiServer) -> str:
    mounted = Path(env.API_SECRET_MOUNT)
    settings.host = server.url.rstrip("/")
    if server.ca_file or (mounted / "ca.crt").is_file():
        path = server.ca_file or str(mounted / "ca.crt")
        settings.ssl_ca_cert = credential_files.check_ca(path, "api.ca_file")
    settings.api_key["authorization"] = f"Bearer {_token(server, mounted / 'token')}"
    return ""


def _token(server: ApiServer, mounted: Path) -> str:
    if token := os.environ.get(env.API_TOKEN):
        return credential_files.parse_token(token, f"${env.API_TOKEN}")
    fix = f"Set api.token_file or api.secret in the site file, or ${env.API_TOKEN}."
    if not server.token_file and not mounted.exists():
        raise UsageError(f"There is no token for {server.url}.", fix=fix)
    return credential_files.read_token(server.token_file or str(mounted), fix)


def _from_context(settings: client.Configuration) -> str:
    files = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
    has_file = any(map(os.path.exists, files.split(os.pathsep)))
    try:
        if "KUBERNETES_SERVICE_HOST" in os.environ and not has_file:
            config.load_incluster_config(settings)
            return (_ACCOUNT / "namespace").read_text().strip()
        config.load_kube_config(files, client_configuration=settings, persist_config=False)
        return str(config.list_kube_config_contexts(files)[1]["context"].get("namespace") or "")
    except Exception as error:  # The loader lets its parsers' errors through, secrets and all.
        detail = str(error) if isinstance(error, config.ConfigException) else "it is not valid"
        raise UsageError(
            f"There is no Kubernetes context in {files}: {detail.rstrip('.')}.",
            fix="Set KUBECONFIG, or [api] in the site file. `run` needs neither without --cluster.",
        ) from None
