"""Which KFP server a command talks to, and as whom."""

import argparse
import os
import re
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kfp.client import (
    KF_PIPELINES_SA_TOKEN_ENV,
    KF_PIPELINES_SA_TOKEN_PATH,
    ServiceAccountTokenVolumeCredentials,
)
from kfp.client.client import KF_PIPELINES_ENDPOINT_ENV

from kfp_trainjob.contract import env, uris
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.secrets import transport
from kfp_trainjob.contract.util import decoding

IN_CLUSTER = "http://ml-pipeline.kubeflow.svc.cluster.local:8888"
HOW = (
    f"Give a token in ${env.HOST_TOKEN} or --token-file, or your browser's session cookie in "
    f"${env.HOST_COOKIE}."
)
_MAX_TOKEN_BYTES = 64 * 1024


def host(options: argparse.Namespace) -> str:
    given = options.host or os.environ.get(KF_PIPELINES_ENDPOINT_ENV)
    if not given and not os.environ.get("KUBERNETES_SERVICE_HOST"):
        raise UsageError(
            "No KFP server is named.",
            fix=f"Pass --host URL, or set ${KF_PIPELINES_ENDPOINT_ENV}.",
        )
    # As copied from the browser, it ends with the UI's own route.
    url = re.split(r"[#?]", given or IN_CLUSTER)[0].strip().rstrip("/")
    if uris.has_credentials(url):
        raise UsageError("The server's address holds credentials.", fix=HOW)
    if not re.fullmatch(r"(?i)https?://(\[[0-9a-f:]+\]|[\w.-]+)(:\d{1,5})?(/\S*)?", url):
        raise UsageError(
            f"{url!r} is not the address of a KFP server.",
            fix="Write it as http://localhost:8080 or https://kubeflow.example.com/pipeline.",
        )
    scheme, _, rest = url.partition("://")
    return f"{scheme.lower()}://{rest}"


def settings(url: str, options: argparse.Namespace) -> dict[str, Any]:
    """Arguments of the kfp client."""
    name = urlsplit(url).hostname or ""
    is_inside = transport.is_service(name)
    found: dict[str, Any] = {}
    account = os.environ.get(KF_PIPELINES_SA_TOKEN_ENV)
    if options.token_file:
        found["credentials"] = _TokenFile(options.token_file)
    elif token := os.environ.get(env.HOST_TOKEN):
        found["existing_token"] = _token(token, f"${env.HOST_TOKEN}")
    elif account or (is_inside and os.path.exists(KF_PIPELINES_SA_TOKEN_PATH)):
        found["credentials"] = _TokenFile(account or KF_PIPELINES_SA_TOKEN_PATH)
    if cookie := os.environ.get(env.HOST_COOKIE, "").strip():
        found["cookies"] = re.sub(r"(?i)^cookie: *", "", cookie)
        if not re.fullmatch(r"[\w.-]+=[ -~]+", found["cookies"]):
            raise UsageError(
                f"${env.HOST_COOKIE} is not a cookie.",
                fix="Write its name and value on one line, as in oauth2_proxy_kubeflow=VALUE.",
            )
    if found:
        transport.check(url, "Your cookie" if found.keys() == {"cookies"} else "Your token")
    if options.ca_file:
        found["ssl_ca_cert"] = _authority(os.path.expanduser(options.ca_file))
    return found


class _TokenFile(ServiceAccountTokenVolumeCredentials):  # type: ignore[misc]
    """Read for each request, since a projected token is replaced within the hour."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser()
        self._get_token()

    def _get_token(self) -> str:
        try:
            with self._path.open("rb") as file:
                content = file.read(_MAX_TOKEN_BYTES + 1)
        except OSError as error:
            raise UsageError(
                f"Cannot read the token file {self._path}: {error.strerror}.", fix=HOW
            ) from error
        where = str(self._path)
        return _token(decoding.decode(content, where, among=decoding.UNICODE), where)


def _token(text: str, where: str) -> str:
    token = re.sub(r"(?i)^bearer +", "", text.strip())
    if not re.fullmatch(r"[!-~]+", token) or len(token) > _MAX_TOKEN_BYTES:
        raise UsageError(f"{where} does not hold a token.", fix="Give it alone, on one line.")
    return token


def _authority(path: str) -> str:
    try:
        ssl.create_default_context(cafile=path)
    except OSError as error:
        why = "it holds no certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise UsageError(
            f"Cannot use the CA file {path}: {why}.", fix="Give the CA's certificate as PEM."
        ) from error
    return path
