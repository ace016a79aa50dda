"""Finds the cluster and the credentials for it."""

import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import urllib3
from kubernetes import client, config

from kfp_trainjob.contract import env
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.secrets import transport
from kfp_trainjob.contract.util import decoding
from kfp_trainjob.launcher.request import ApiServer

_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_MAX_TOKEN_BYTES = 64 * 1024


@dataclass(frozen=True)
class Connection:
    client: Any
    namespace: str


def connect(server: ApiServer) -> Connection:
    """The site's server if it names one, else a kubeconfig, else this pod's own account."""
    settings = client.Configuration()
    settings.retries = False  # `Api.call` does that, for every kind of trouble.
    namespace = _from_site(settings, server) if server.url else _from_context(settings)
    if settings.api_key:
        transport.check(settings.host, "The token of your Kubernetes context")
    if server.insecure_skip_tls_verify:
        settings.verify_ssl = False
    if not settings.verify_ssl:  # Asked for, here or in the kubeconfig.
        urllib3.disable_warnings(urllib3.exceptions.InsecureRequestWarning)
    return Connection(client.ApiClient(settings), namespace or "default")


def _from_site(settings: Any, server: ApiServer) -> str:
    mounted = Path(env.API_SECRET_MOUNT)
    settings.host = server.url.rstrip("/")
    authority = Path(server.ca_file or mounted / "ca.crt").expanduser()
    if authority.is_file():
        try:
            ssl.create_default_context(cafile=authority)
        except OSError as error:
            raise UsageError(
                f"{authority} holds no certificate.", fix="Give the server's CA, in PEM form."
            ) from error
        settings.ssl_ca_cert = str(authority)
    elif server.ca_file:
        raise UsageError(f"There is no file {authority}.", fix="Correct api.ca_file in the site.")
    settings.api_key["authorization"] = f"Bearer {_token(server, mounted / 'token')}"
    return ""


def _token(server: ApiServer, mounted: Path) -> str:
    token, source = os.environ.get(env.API_TOKEN, ""), f"${env.API_TOKEN}"
    if not token:
        source = os.path.expanduser(server.token_file or mounted)
        try:
            with open(source, "rb") as file:
                content = file.read(_MAX_TOKEN_BYTES)
        except OSError as error:
            why = f": cannot read {source}: {error.strerror}" if server.token_file else ""
            raise UsageError(
                f"There is no token for {server.url}{why}.",
                fix=f"Set api.token_file or api.secret in the site file, or ${env.API_TOKEN}.",
            ) from error
        token = decoding.decode(content, source, among=decoding.UNICODE)
    token = token.strip().removeprefix("Bearer ")
    # Checked here, because the HTTP library would quote a bad header in its error.
    if not token or not token.isascii() or not token.isprintable():
        raise UsageError(f"{source} does not hold a token.", fix="Put it there alone, on one line.")
    return token


def _from_context(settings: Any) -> str:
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
